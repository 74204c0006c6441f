"""Judging a sweep as one job, whose status follows from those of its trials."""

from __future__ import annotations

import time

from gpuferry.agent.run.controller import JobController
from gpuferry.agent.store.endings import (
    conclude_sweep,
    count_states,
    first_start,
    statuses_of_trials,
)
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.state import State, Status
from gpuferry.core.system.records import Json

_SHORTEST_PAUSE_S = 0.2  # between a follower's looks at all trials


class SweepController(JobController):
    """Wraps the scheduler's controller, which it asks about each trial."""

    def __init__(self, inner: JobController) -> None:
        self._inner = inner
        self.keeps_secrets = inner.keeps_secrets
        self._ended: dict[str, Status] = {}
        self._tallies: dict[str, dict[str, int]] = {}
        self._next_look: dict[str, float] = {}

    def admit(self, job: Job, facts: HostFacts) -> None:
        self._inner.admit(job, facts)

    def start(self, job: Job) -> None:
        self._inner.start(job)

    def status(self, job: Job) -> Status:
        status, began = self._inner.status(job), time.monotonic()
        if status.trials and not status.is_active:
            self._tallies[job.id] = status.trials
            return status
        if self._inner.is_elsewhere():  # where any trial can be ended behind ferry's back
            statuses = list(map(self._status_of_trial, job.trials()))
        else:
            statuses = list(statuses_of_trials(job, self._status_of_trial))
        self._tallies[job.id] = count_states(statuses)
        took_s = time.monotonic() - began
        self._next_look[job.id] = began + max(_SHORTEST_PAUSE_S, 10 * took_s)
        if status.state != State.QUEUED:
            return status
        if not any(each.is_active for each in statuses):
            conclude_sweep(job)
            return job.status()
        started = first_start(statuses)
        if any(each.state == State.RUNNING for each in statuses):
            return status._replace(state=State.RUNNING, started=started, reason=None)
        waiting = next((each.reason for each in statuses if each.is_active and each.reason), None)
        return status._replace(started=started, reason=status.reason or waiting)

    def is_active_now(self, job: Job) -> bool:
        if time.monotonic() < self._next_look.get(job.id, 0):
            return job.status().is_active
        return super().is_active_now(job)

    def is_status_stale(self, job: Job) -> bool:
        return self._inner.is_status_stale(job)

    def details(self, job: Job) -> Json:
        tally = {"trials": self._tallies[job.id], "metric": job.plan.trial_table.metric}
        return {**self._inner.details(job), **tally}

    def notice(self, job: Job) -> tuple[object, str] | None:
        tally = dict(self._tallies.get(job.id, {}))
        if set(tally) <= {State.QUEUED}:
            has_begun = not job.trial(1).is_waiting_trial()  # since the tally was taken
            return None if has_begun else self._inner.notice(job)
        tally[State.QUEUED] = tally.get(State.QUEUED, 0) + tally.pop(State.PREPARING, 0)
        words = ", ".join(f"{count} {state}" for state, count in tally.items() if count)
        return words, f"trials: {words}"

    def deliver_request(self, job: Job) -> None:
        self._inner.deliver_request(job)
        self.status(job)

    def warning(self, job: Job) -> str | None:
        return self._inner.warning(job)

    def has_child_jobs(self, job: Job) -> bool:
        return self._inner.has_child_jobs(job)

    def _status_of_trial(self, trial: Job) -> Status:
        status = self._ended.get(trial.id) or self._inner.status(trial)
        if not status.is_active:
            self._ended[trial.id] = status
        return status
