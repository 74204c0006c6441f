"""A host's part in a pool: saying what a job would meet here, and giving one up to another host."""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent.env import resolutions
from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import granting
from gpuferry.agent.queue.ledger import Ledger
from gpuferry.agent.queue.waitlist import Waitlist, want_of_request
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.records import Json


def outlook(root: Root, plan: Plan) -> Json:
    board, gpus = Ledger().board(), read_gpus().gpus if plan.gpus.number else ()
    want = want_of_request(plan.id, plan.gpus, plan.time_limit_s, gpus)
    known = resolutions.known(root, plan.stack) if plan.stack.uv else None
    return {
        **granting.outlook(Waitlist(root), want, board, gpus),
        "has_environment": not plan.stack.uv or bool(known and resolutions.is_built(known)),
        "has_data": not BlobStore(root).missing(list(plan.cargo.data.values()), []),
    }


def hold(job: Job, move: str) -> bool:
    """Keep a queued job from starting while it moves. Return False if it is too late for that."""
    if move in job.holds():
        return True
    if not (Waitlist(job.root).is_parked(job.id) and job.task.supervisor.take()):
        return False
    try:
        if job.task.status().state == State.QUEUED and not job.task.status().started:
            job.hold(move)
    finally:
        job.task.supervisor.release()
    return move in job.holds()


def end_move(job: Job, move: str, controller: JobController, *, has_moved: bool) -> None:
    """Discard a held job that another host now has, or else let it wait here again."""
    waitlist = Waitlist(job.root)
    if has_moved:
        waitlist.remove(job.id)
        job.discard()
    else:
        job.release(move)
        controller.status(job)  # which starts whatever it lacks of dispatcher and supervisor
    waitlist.wake_dispatcher()


def has_arrived(root: Root, job_id: str, controller: JobController) -> bool:
    """Say whether a job that was moved here has been accepted. If not, it never will be."""
    while not (root.cleaned / job_id).exists():
        if Job.forbid(root, job_id):
            return False
        with suppress(NoSuchJob):
            job = Job.open(root, job_id)
            if job.task.supervisor.generation():  # until then, its agent may still take it back
                return True
            controller.status(job)
        time.sleep(0.05)
    return True
