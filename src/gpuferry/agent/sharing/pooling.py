"""A host's part in a pool: saying what a job would meet here, and giving one up to another host."""

from __future__ import annotations

from gpuferry.agent import resolutions
from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.jobs import Job
from gpuferry.agent.launcher import Starter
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


def hold(job: Job) -> bool:
    """By becoming its steward. Should this process end, the job goes on as it was."""
    if not (Waitlist(job.root).is_parked(job.id) and job.task.supervisor.take()):
        return False
    if job.task.state().state == "queued" and not job.task.state().started:
        return True
    job.task.supervisor.release()
    return False


def let_go(job: Job, starter: Starter, *, moved: bool) -> None:
    waitlist = Waitlist(job.root)
    if moved:
        waitlist.remove(job.id)
        job.discard()
        waitlist.wake_dispatcher()
        return
    job.task.supervisor.release()
    if not waitlist.wake_dispatcher():
        starter.start_dispatcher()
