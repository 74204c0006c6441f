"""Moves a waiting job between the hosts of a pool, so that it runs on exactly one of them.

The client notes the successor's id, has the first host hold the job, and submits the successor.
Then it settles the move: the second host says whether it has the successor, and if not, refuses it
for good. Only that answer makes the first host discard the job or release it. Every step can be
repeated, so any later command settles a move that was cut off.
"""

from contextlib import AbstractContextManager

from gpuferry import backends
from gpuferry.core.system import tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient

_PATIENCE_S = 5  # for the first host; short, since the successor may already be running


class AlreadyStarted(FerryError):
    """The job has started where it was, so it cannot move."""


def in_progress(job: KnownJob) -> AbstractContextManager[None]:
    """Keep other commands from settling the job's move while this process is making it."""
    return tempfiles.mark(index.folder(), job.id)


def hold(job: KnownJob, source: AgentClient, successor_id: str) -> None:
    """Keep the job from starting until its move is settled. Raise if it is too late for that."""
    index.save((index.load(job.id) or job)._replace(successor=successor_id))
    if not source.host.hold(job.id, successor_id):
        raise AlreadyStarted(f"job {job.id} has started on {job.target.name}")


def settle(job: KnownJob) -> KnownJob:
    """Return the successor if its host has it, and otherwise the job, which may start again."""
    if not job.successor:
        return job
    successor = index.load(job.successor) or index.load(job.successor, cleaned=True)
    if successor and not successor.report:
        with backends.connect(successor.target) as destination:
            if destination.agent.host.has_arrived(successor.id):
                for report in destination.status([successor.id]):
                    successor = index.add(successor, report)
            else:
                index.forget(successor.id)
                successor = None
    try:
        with backends.connect(job.target) as source:
            source.link.patience_s = _PATIENCE_S
            source.agent.host.end_move(job.id, job.successor, has_moved=bool(successor))
    except FerryError:
        if successor:  # the job stays held, and a later command discards it
            return successor
        raise
    if successor:
        index.record_move(job.id, successor.id)
    return successor or index.save(job._replace(successor=None))


def try_to_settle(job: KnownJob, reporter: Reporter) -> KnownJob:
    """Settle a move that another command left unfinished, if there is one and both hosts answer."""
    if not job.successor or tempfiles.is_marked(index.folder(), job.id):
        return job
    try:
        settled = settle(job)
    except FerryError as error:
        reporter.warn(f"job {job.id} is held until its move can be settled: {error.message}")
        return job
    if settled.id != job.id:
        reporter.say(f"job {job.id} has moved to {settled.target.name}, as job {settled.id}")
    return settled
