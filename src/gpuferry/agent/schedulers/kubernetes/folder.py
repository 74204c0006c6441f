"""A Kubernetes job's folder: what it records about its pods, and which parts they exchange.

jobs/GROUP/0/pods/
    key.json       the key with which the holder and the pods authenticate each other
    handed-over    Kubernetes has accepted the job's Job objects
    sight.json     what a client last observed of those objects
    INDEX/         see `pod_lease`
kubernetes/GROUP   exists until the job has ended and its objects are deleted
"""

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
from gpuferry.core.model.kubernetes import POD_NAME, ObservedStatus
from gpuferry.core.model.topology import node_id
from gpuferry.core.model.tree import FILE, Entry, Tree
from gpuferry.core.system import files, records

_OF_A_JOB = (
    "endpoint.json",
    "progress.json",
    "partitions.json",
    "notified.json",
    "stall-notified.json",
)
_OF_A_TASK = (
    "environment.json",
    "borrowed.json",
    "built.json",
    "usage.json",
    "writes.json",
    "state.json",
)
_LOG = re.compile(r"jobs/[^/]+/\d+/[^/]+/attempts/\d+/([^/]+\.)?(stdout|stderr|notes)")
_OF_ONE_POD = ("/endpoint.json", "/environment.json", "stdout", "stderr")


def folder_of(group: Job) -> Path:
    return group.path / "pods"


def key_of(group: Job) -> str:
    return str((records.read(folder_of(group) / "key.json") or {})["key"])


def group_of(job: Job) -> Job:
    """Return the job that was submitted: a trial's sweep, a node's distributed job, or itself."""
    return job.sweep or (Job.open(job.root, job.plan.shape.job) if job.plan.shape else job)


def indexes_of(job: Job) -> range:
    """Return the indexes of the pods that work for a job or a trial."""
    if job.plan.shape:
        return range(len(job.plan.shape.endpoints))
    return range(0) if job.plan.sweep else range(max(job.number - 1, 0), max(job.number, 1))


def served_by(group: Job, index: int) -> Job:
    """Return the job or trial whose end also ends the pod at this index."""
    return group.trial(index + 1) if group.plan.sweep else group


def jobs_in_pod(group: Job, index: int) -> list[Job]:
    """Open the jobs that have a runner in the pod at this index. Raise if one has been cleaned."""
    if group.plan.shape:
        node = node_id(group.id, index)
        ids = [node, group.id] if index == 0 else [node]
    else:
        ids = [served_by(group, index).id]
    return [Job.open(group.root, job_id) for job_id in ids]


def eviction_notice(job: Job) -> Path:
    """Return the file by which this pod tells its runners that it is being evicted."""
    return job.path / f"evicted-{os.environ[POD_NAME]}"


def last_observed(group: Job) -> ObservedStatus:
    record = records.read(folder_of(group) / "sight.json")
    return ObservedStatus.from_json(record) if record else ObservedStatus()


def save_observed(group: Job, observed: ObservedStatus) -> ObservedStatus:
    """Save and return the status with the endings seen earlier, since deleted pods soon vanish."""
    earlier = last_observed(group)
    merged = observed._replace(endings={**earlier.endings, **observed.endings})
    if merged != earlier:
        records.write(folder_of(group) / "sight.json", records.to_json(merged))
    return merged


def is_log(path: str) -> bool:
    return bool(_LOG.fullmatch(path))


def path_in_root(job: Job, path: Path) -> str:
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
            # Copies of the chief's files are skipped, since the chief gives them to the next pod.
            borrowed = job.task.borrowed()
            for path, entry in scanning.readable(scanning.scan(job)).items():
                if not (entry.kind == FILE and path in borrowed and entry.is_like(borrowed[path])):
                    found[path_in_root(job, job.task.locate(path))] = entry
    return found


def inheritance_of(jobs: list[Job]) -> Tree:
    """List what a new pod starts from: plans, and what earlier pods or a resumed job left."""
    starting = (job.plan.cargo.resumed_job for job in jobs if not job.task.work.exists())
    resumed = [Job.open(jobs[0].root, job_id) for job_id in starting if job_id]
    plans = [(job.sweep or job).path / "job.json" for job in (*jobs, *resumed)]
    plans += [job.pipeline.turn_file for job in (*jobs, *resumed)]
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
