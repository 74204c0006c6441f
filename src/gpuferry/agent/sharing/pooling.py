"""A host's part in a pool: saying what a job would meet here, and giving one up to another host."""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent import resolutions
from gpuferry.agent.custody import Custody
from gpuferry.agent.errors import NoSuchJob
from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.jobs import Job
from gpuferry.agent.plan import Plan
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.sharing import granting
from gpuferry.agent.sharing.ledger import Ledger
from gpuferry.agent.sharing.waitlist import Waitlist, want_of_request
from gpuferry.agent.store import Store


def outlook(root: Root, plan: Plan) -> Json:
    board, gpus = Ledger().board(), read_gpus().gpus if plan.gpus.number else ()
    want = want_of_request(plan.id, plan.gpus, plan.time_limit_s, gpus)
    known = resolutions.known(root, plan.stack) if plan.stack.uv else None
    return {
        **granting.outlook(Waitlist(root), want, board, gpus),
        "has_environment": not plan.stack.uv or bool(known and resolutions.is_built(known)),
        "has_data": not Store(root).missing(list(plan.cargo.data.values()), []),
    }


def hold(job: Job, move: str) -> bool:
    """Keep a queued job from starting while it moves. Return False if it is too late for that."""
    if move in job.holds():
        return True
    if not (Waitlist(job.root).is_parked(job.id) and job.task.supervisor.take()):
        return False
    try:
        if job.task.state().state == "queued" and not job.task.state().started:
            job.hold(move)
    finally:
        job.task.supervisor.release()
    return move in job.holds()


def end_move(job: Job, move: str, custody: Custody, *, has_moved: bool) -> None:
    """Discard a held job that another host now has, or else let it wait here again."""
    waitlist = Waitlist(job.root)
    if has_moved:
        waitlist.remove(job.id)
        job.discard()
    else:
        job.release(move)
        custody.state(job)  # which starts whatever it lacks of dispatcher and supervisor
    waitlist.wake_dispatcher()


def has_arrived(root: Root, job_id: str, custody: Custody) -> bool:
    """Say whether a job that was moved here has been accepted. If not, it never will be."""
    while not (root.cleaned / job_id).exists():
        if Job.forbid(root, job_id):
            return False
        with suppress(NoSuchJob):
            job = Job(root, job_id)
            if job.task.supervisor.generation():  # until then, its agent may still take it back
                return True
            custody.state(job)
        time.sleep(0.05)
    return True
