"""Why an attempt failed. One failure brings on others, so only the first counts."""

from __future__ import annotations

import signal
from typing import Sequence

from gpuferry.agent.distributed.coordinator.node_client import NodeLost
from gpuferry.agent.distributed.coordinator.task_group import TaskGroup
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.model.topology import TaskId

_MEASURABLE_SKEW_S = 0.05  # less may be only the time that a report took


def first_of(task_group: TaskGroup, failed: Sequence[TaskId]) -> TaskId:
    def end(seat: TaskId) -> float:
        skew_s = task_group.member(seat).clock_ahead_s
        return (task_group.status(seat).ended or 0) - skew_s * (abs(skew_s) > _MEASURABLE_SKEW_S)

    return min(failed, key=end)


def of_task(job: Job, task_group: TaskGroup, seat: TaskId) -> Outcome:
    status = task_group.status(seat)
    who = f"{seat.title} on {task_group.member(seat).host}"
    if status.reason:
        words = f"{who} failed: {status.reason}"
    elif status.exit_code == 128 + signal.SIGKILL:
        words = f"{who} was killed"
    else:
        words = f"{who} exited with status {status.exit_code}"
    hint = status.hint or f"ferry logs --role {seat.role}:{seat.number} {job.id}"
    # What could not even start would not start the next time.
    return Outcome(
        State.FAILED, status.exit_code, words, hint, may_retry=status.started is not None
    )


def of_loss(job: Job, loss: NodeLost) -> Outcome:
    return job.lost(loss.message)._replace(may_retry=True, lost_node=loss.member.host)
