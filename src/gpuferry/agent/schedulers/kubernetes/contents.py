"""The parts of a job's folder that a pod and the holder exchange, by their paths in the root."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

from gpuferry.agent.distributed.node.tasks import tasks_of
from gpuferry.agent.store import scanning
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system import files

_OF_A_JOB = ("endpoint.json", "progress.json", "partitions.json")
_OF_A_TASK = ("environment.json", "borrowed.json", "usage.json", "writes.json", "state.json")
_LOG = re.compile(r"jobs/[^/]+/\d+/[^/]+/attempts/\d+/([^/]+\.)?(stdout|stderr|notes)")
_OF_ONE_POD = ("/endpoint.json", "/environment.json", "stdout", "stderr")


def is_log(path: str) -> bool:
    return bool(_LOG.fullmatch(path))


def name_of(job: Job, path: Path) -> str:
    return str(path.relative_to(job.root.path))


def tasks_in(jobs: Iterable[Job]) -> list[Job]:
    return [task for job in jobs for task in (job, *(tasks_of(job) if job.plan.is_node else ()))]


def records_of(jobs: list[Job]) -> Tree:
    """List states and logs. States are read first, so that no log is older than its state."""
    tasks = [job.task for job in tasks_in(jobs)]
    paths = [task.path / name for task in tasks for name in _OF_A_TASK]
    paths += [job.path / name for job in jobs for name in _OF_A_JOB]
    for task in tasks:
        for number in files.names_in(task.path / "attempts"):
            attempt = task.attempt(int(number)).path
            paths += [attempt / name for name in files.names_in(attempt)]
    root = jobs[0].root
    paths += [root.node_facts / name for name in files.names_in(root.node_facts)]
    return dict(_entries(root, paths))


def work_of(jobs: Iterable[Job]) -> Tree:
    """List the files in the jobs' working copies."""
    found: Tree = {}
    for job in tasks_in(jobs):
        found.update(_entries(job.root, [job.task.sandbox]))
        if not job.task.shares_sandbox:
            found.update(_entries(job.root, [job.task.work]))
            for path, entry in scanning.readable(scanning.scan(job)).items():
                found[name_of(job, job.task.locate(path))] = entry
    return found


def inheritance_of(jobs: list[Job]) -> Tree:
    """List what a new pod starts from: plans, and what earlier pods or a resumed job left."""
    starting = (job.plan.cargo.resumed_job for job in jobs if not job.task.work.exists())
    resumed = [Job.open(jobs[0].root, job_id) for job_id in starting if job_id]
    plans = [(job.sweep or job).path / "job.json" for job in (*jobs, *resumed)]
    kept = {
        path: entry
        for path, entry in records_of(jobs).items()
        if path.startswith("jobs/") and not path.endswith(_OF_ONE_POD)
    }
    return {**dict(_entries(jobs[0].root, plans)), **kept, **work_of([*jobs, *resumed])}


def _entries(root: Root, paths: Iterable[Path]) -> Iterator[tuple[str, Entry]]:
    for path in map(str, paths):
        with suppress(FileNotFoundError):
            if entry := Entry.from_stat(os.lstat(path), path):
                yield path[len(str(root.path)) + 1 :], entry
