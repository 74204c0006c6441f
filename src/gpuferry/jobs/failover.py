"""Reaches a distributed job through the other hosts of its pool, when its own is gone."""

from collections.abc import Mapping
from contextlib import suppress

from gpuferry import backends
from gpuferry.core.model.state import KILL, State
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.jobs import connections
from gpuferry.jobs.index import KnownJob
from gpuferry.plan.config import Target, UserConfig


def by_any_host(job: KnownJob) -> KnownJob:
    """Return the job, or for a distributed job whose host is down, its other hosts' view of it."""
    if not (job.pool and job.is_distributed) or job.is_cleaned:
        return job
    with suppress(LinkLost), backends.connect(job.target) as backend:
        backend.agent.now()
        return job
    return from_the_others(job) or job


def from_the_others(job: KnownJob) -> KnownJob | None:
    """Return the job as its other hosts see it.

    Hosts that do not share the job's folder can only report that their nodes are lost.
    """
    nodes = _nodes(job)
    others = [
        host for host in pool_hosts(job) if host != job.target and host.address in nodes.values()
    ]
    answers = connections.query_all(
        others, lambda backend, _: backend.status([job.id, *nodes]), bool
    )
    for host in others:
        reports = answers[host.address]
        states = {} if isinstance(reports, FerryError) else {r.id: r for r in reports}
        if job.id in states:
            return job._replace(target=host, report=states[job.id])
        if job.is_active and job.report and State.LOST in (r.state for r in states.values()):
            reason = f"{job.target.address}, which coordinated it, fell silent"
            hint = f"ferry resume {job.id}, once {job.target.address} is back with its checkpoints"
            ended = job.report._replace(state=State.LOST, reason=reason, hint=hint, stale=False)
            return job._replace(report=ended)
    return None


def kill_nodes(job: KnownJob) -> None:
    """Kill an ended job's nodes. One that the coordinator never reached would wait an hour."""
    nodes = {host: node for node, host in _nodes(job).items()}
    hosts = [host for host in pool_hosts(job) if host.address in nodes]
    connections.query_all(
        hosts, lambda backend, host: backend.cancel(nodes[host.address], KILL), bool
    )


def _nodes(job: KnownJob) -> Mapping[str, str]:
    return (job.report and job.report.nodes) or {}


def pool_hosts(job: KnownJob) -> list[Target]:
    return UserConfig().members(job.pool) if job.pool else []
