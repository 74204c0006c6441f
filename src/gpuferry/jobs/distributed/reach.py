"""Reaching a distributed job on a pool: by another host when its own is gone, and task by task."""

from contextlib import suppress

from gpuferry import backends
from gpuferry.agent.errors import FerryError, LinkLost
from gpuferry.agent.jobs import KILL
from gpuferry.agent.records import Json
from gpuferry.jobs import pull, survey
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.pull import Pulled, Selection
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.survey import Switchboard
from gpuferry.link.link import Link
from gpuferry.plan.config import Target, UserConfig


def by_any_host(job: KnownJob) -> KnownJob:
    """With another host as its target, if its own is out of reach and that one has its folder."""
    with suppress(LinkLost), backends.connect(job.target) as backend:
        backend.storage.call("now")
        return job
    return from_the_others(job) or job


def from_the_others(job: KnownJob) -> KnownJob | None:
    """What its other hosts can say. Without its folder, only that they have given it up."""
    nodes: Json = (job.report or {}).get("nodes") or {}
    others = [host for host in _hosts(job) if host != job.target and host.address in nodes.values()]
    answers = survey.survey(others, lambda backend, _: backend.status([job.id, *nodes]), bool)
    for host in others:
        reports = answers[host.address]
        states = {} if isinstance(reports, FerryError) else {r["id"]: r for r in reports}
        if job.id in states:
            return job._replace(target=host, report=states[job.id])
        if job.is_active and job.report and "lost" in (r["state"] for r in states.values()):
            reason = f"{job.target.address}, which coordinated it, fell silent"
            hint = f"ferry resume {job.id}, once {job.target.address} is back with its checkpoints"
            ended = {"state": "lost", "reason": reason, "hint": hint, "stale": False}
            return job._replace(report={**job.report, **ended})
    return None


def recall_nodes(job: KnownJob) -> None:
    """Of a job that has ended. One that its coordinator never reached would wait for an hour."""
    nodes = {host: node for node, host in (job.report or {}).get("nodes", {}).items()}
    hosts = [host for host in _hosts(job) if host.address in nodes]
    survey.survey(hosts, lambda backend, host: backend.cancel(nodes[host.address], KILL), bool)


def pull_all(link: Link, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    """The chief's outputs, and each other task's in a folder with its name."""
    whole, limit_bytes = pull.pull(link, job, reporter, selection), selection.limit_bytes
    # A host's word decides only which of the user's own hosts is asked.
    hosts = {host.address: host for host in _hosts(job) if host != job.target}
    tasks = [
        {**task, "folder": task["id"].rpartition(":")[2] + f"-on-{task['host']}" * is_former}
        for report in link.call("status", ids=[job.id])
        for is_former, key in enumerate(("tasks", "former_tasks"))
        for task in report.get(key, ())
        if task["has_own_outputs"]
    ]
    with Switchboard() as board:
        for task in tasks:
            left = limit_bytes and max(limit_bytes - sum(whole.files.values()), 1)
            rest = selection._replace(limit_bytes=left)
            own = [board[hosts[task["host"]]].storage] if task["host"] in hosts else []
            problems = []
            for source in (*own, link):  # the last has them too, if the home is shared
                try:
                    part = pull.pull(source, job, reporter, rest, (task["id"], task["folder"]))
                except FerryError as error:
                    problems.append(error.message)
                else:
                    whole.absorb(part)
                    break
            else:
                whole.skipped[f"the outputs of {task['folder']}"] = problems[0]
    return whole


def _hosts(job: KnownJob) -> list[Target]:
    return UserConfig().members(job.pool) if job.pool else []
