"""Waits for a pipeline step's turn where the job folders are: in the holder, or on the volume."""

from __future__ import annotations

from typing import Callable

from gpuferry.agent.run import pipelines
from gpuferry.agent.store import endings, notifying
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import NOTIFY_URL
from gpuferry.core.system.errors import DISK_FULL, FerryError


def conclude_earlier_sweeps(group: Job) -> None:
    """End the awaited sweeps whose trials have all ended.

    Without a shared volume, no trial's pod can see the other trials and do this.
    """
    for step in pipelines.awaited(group):
        if step.plan.sweep:
            endings.conclude_sweep(step)


def await_turn(group: Job, sleep: Callable[[float], None], notify_url: str | None = None) -> bool:
    """Return True once the job may start, or False once it has ended without starting.

    No client need be there, so this also cancels the job if an earlier step has failed.
    """
    group.secrets.keep_in_memory({NOTIFY_URL: notify_url} if notify_url else {})
    while group.status().is_active:
        if not group.plan.after or group.pipeline.has_had_its_turn():
            return True
        # Read before the check for failures, so that a step that fails in between is not taken for
        # a success.
        steps = pipelines.awaited(group)
        if pipelines.cancel_if_doomed(group) or group.is_asked_to_stop():
            _cancel(group)
        elif not steps and _take_turn(group):
            return True
        sleep(pipelines.POLL_S)
        group.require()
    if notify_url:  # the process that ended the job did not have the URL to notify
        notifying.post_end(group, group.status())
    return False


def _take_turn(group: Job) -> bool:
    """Store what the job inherits, and return whether that worked.

    Any failure cancels the job, except a full disk, which may clear.
    """
    try:
        pipelines.take_turn(group, group.task.last_attempt().note)
    except (FerryError, OSError) as error:
        if not (isinstance(error, OSError) and error.errno in DISK_FULL):
            pipelines.call_off(group, f"what it inherits could not be stored: {error}")
        return False
    return True


def _cancel(group: Job) -> None:
    if group.plan.sweep:
        endings.conclude_sweep(group)
    else:
        endings.finish(group, group.cancelled_while_waiting())
