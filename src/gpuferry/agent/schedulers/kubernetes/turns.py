"""Waiting for a pipeline step's turn where the job folders are: in the holder, or on the volume."""

from __future__ import annotations

from typing import Callable

from gpuferry.agent.run import pipelines
from gpuferry.agent.store import endings, notifying
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import NOTIFY_URL


def await_turn(group: Job, sleep: Callable[[float], None], notify_url: str | None = None) -> bool:
    """Return True once the job may start, or False once it has ended without starting.

    No client need be there, so this concludes earlier sweeps, and cancels a job that is doomed.
    """
    group.unstored_secrets = {NOTIFY_URL: notify_url} if notify_url else {}
    while group.status().is_active:
        if not group.plan.after or group.turn_record.exists():
            return True
        steps = pipelines.awaited(group)  # first, since one may fail at any moment
        if pipelines.cancel_if_doomed(group) or group.stop_request():
            _cancel(group)
        elif not steps:
            pipelines.take_turn(group, group.task.last_attempt().note)
            return True
        for sweep in (step for step in steps if step.plan.sweep):
            endings.conclude_sweep(sweep)
        sleep(pipelines.POLL_S)
        group.require()
    if notify_url:  # whoever else ended the job had no address to post to
        notifying.post_end(group, group.status())
    return False


def _cancel(group: Job) -> None:
    if group.plan.sweep:
        endings.conclude_sweep(group)
    else:
        endings.finish(group, group.cancelled_while_waiting())
