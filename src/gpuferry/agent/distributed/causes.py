"""Why an attempt failed. One failure brings on others, so only the first counts."""

from __future__ import annotations

import signal
from typing import Sequence

from gpuferry.agent.distributed.ensemble import Ensemble
from gpuferry.agent.distributed.member import NodeLost
from gpuferry.agent.distributed.shape import Seat
from gpuferry.agent.jobs import Job, Outcome

_MEASURABLE_SKEW_S = 0.05  # less may be only the time that a report took


def first_of(ensemble: Ensemble, failed: Sequence[Seat]) -> Seat:
    def end(seat: Seat) -> float:
        skew_s = ensemble.member(seat).clock_ahead_s
        return (ensemble.state(seat).ended or 0) - skew_s * (abs(skew_s) > _MEASURABLE_SKEW_S)

    return min(failed, key=end)


def of_task(job: Job, ensemble: Ensemble, seat: Seat) -> Outcome:
    state = ensemble.state(seat)
    who = f"{seat.title} on {ensemble.member(seat).host}"
    if state.reason:
        words = f"{who} failed: {state.reason}"
    elif state.exit_code == 128 + signal.SIGKILL:
        words = f"{who} was killed"
    else:
        words = f"{who} exited with status {state.exit_code}"
    hint = state.hint or f"ferry logs --role {seat.role}:{seat.number} {job.id}"
    # What could not even start would not start the next time.
    return Outcome("failed", state.exit_code, words, hint, may_retry=state.started is not None)


def of_loss(job: Job, loss: NodeLost) -> Outcome:
    return job.lost(loss.message)._replace(may_retry=True, lost_node=loss.member.host)
