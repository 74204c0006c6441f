"""Records a job's end, and a sweep's once its last trial has ended."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Callable, Iterator, Sequence

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import FAILED_STATES, Outcome, State, Status
from gpuferry.core.system.quantities import count_of


def finish(job: Job, outcome: Outcome) -> None:
    """Record the end of a job, and that of its sweep if it was the last trial to end."""
    _record_end(job, outcome)
    if job.sweep:
        conclude_sweep(job.sweep)


def _record_end(job: Job, outcome: Outcome) -> None:
    """Post the job's notification, if it has one, and then record its end.

    Recording the end deletes the address, and the last report has to say how the post went.
    """
    if not job.sweep and job.plan.notifies:
        from gpuferry.agent.store import notifying

        notifying.post_end(job, job.status_after(outcome))
    job.record_end(outcome)


def conclude_sweep(sweep: Job) -> None:
    """End the sweep if all trials have ended. Any process may do so, as all write the same."""
    statuses = []
    for status in statuses_of_trials(sweep, lambda trial: trial.status()):
        if status.is_active:
            return
        statuses.append(status)
    with suppress(OSError):
        if sweep.exists() and (earlier := sweep.status()).is_active:
            ended = earlier._replace(started=first_start(statuses), trials=count_states(statuses))
            sweep.task.write_status(ended)
            _record_end(sweep, _outcome(sweep, statuses[::-1]))


def statuses_of_trials(sweep: Job, status_of: Callable[[Job], Status]) -> Iterator[Status]:
    """Yield the trials' statuses, last first. Trials without a folder all share one status."""
    with_folders, of_the_rest = {trial.number for trial in sweep.trials_with_folders()}, None
    for number in reversed(sweep.trial_numbers()):
        if number in with_folders:
            yield status_of(sweep.trial(number))
        else:
            of_the_rest = of_the_rest or status_of(sweep.trial(number))
            yield of_the_rest


def count_states(statuses: Sequence[Status]) -> dict[str, int]:
    return dict(sorted(Counter(status.label for status in statuses).items(), reverse=True))


def first_start(statuses: Sequence[Status]) -> float | None:
    return min(filter(None, (status.started for status in statuses)), default=None)


def _outcome(sweep: Job, statuses: Sequence[Status]) -> Outcome:
    unhappy = [status for status in statuses if status.label not in ("succeeded", "stopped")]
    if not unhappy:
        return Outcome(State.SUCCEEDED, 0)
    exit_code = next((code for status in unhappy if (code := status.exit_status)), 0)
    failed = sum(status.state in FAILED_STATES for status in statuses)
    if sweep.is_asked_to_stop() or not failed:
        return Outcome(State.CANCELLED, exit_code, sweep.pipeline.why_called_off())
    return Outcome(
        State.FAILED,
        exit_code,
        f"{failed} of {count_of(len(statuses), 'trial')} failed",
        f"ferry show {sweep.id}.N or ferry logs {sweep.id}.N for trial N, "
        f"and ferry rerun --failed {sweep.id}",
    )
