"""A sweep as one job: number 0 of its group, whose state follows from those of its trials."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import suppress
from typing import Callable, Iterator, Sequence

from gpuferry.agent.custody import Custody
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.jobs import Job, Outcome, State
from gpuferry.agent.quantities import count_of
from gpuferry.agent.records import Json

FAILED_STATES = ("failed", "timeout", "lost")

_SHORTEST_PAUSE_S = 0.2  # between a follower's looks at all trials


def conclude(sweep: Job) -> None:
    """End the sweep if its last trial has ended. Whoever notices may; all would write the same."""
    states = []
    for state in _states(sweep, Job.state):
        if state.is_active:
            return
        states.append(state)
    with suppress(OSError):
        if sweep.exists() and (earlier := sweep.state()).is_active:
            ended = earlier._replace(started=_first_start(states), trials=_tally(states))
            sweep.task.write_state(ended)
            sweep.finish(_outcome(sweep, states[::-1]))


def _states(sweep: Job, state_of: Callable[[Job], State]) -> Iterator[State]:
    """The last trial's first. All that have no folder are alike, so one of them answers for all."""
    with_folders, of_the_rest = {trial.number for trial in sweep.trials_with_folders()}, None
    for number in reversed(sweep.trial_numbers()):
        if number in with_folders:
            yield state_of(sweep.trial(number))
        else:
            of_the_rest = of_the_rest or state_of(sweep.trial(number))
            yield of_the_rest


class SweepCustody(Custody):
    def __init__(self, inner: Custody) -> None:
        self._inner = inner
        self.keeps_secrets = inner.keeps_secrets
        self._ended: dict[str, State] = {}
        self._tallies: dict[str, dict[str, int]] = {}
        self._next_look: dict[str, float] = {}

    def admit(self, job: Job, facts: HostFacts) -> None:
        self._inner.admit(job, facts)

    def start(self, job: Job) -> None:
        self._inner.start(job)

    def state(self, job: Job) -> State:
        state, began = self._inner.state(job), time.monotonic()
        if state.trials and not state.is_active:
            self._tallies[job.id] = state.trials
            return state
        if self._inner.is_elsewhere():  # where any trial can be ended behind ferry's back
            states = list(map(self._state_of_trial, job.trials()))
        else:
            states = list(_states(job, self._state_of_trial))
        self._tallies[job.id] = _tally(states)
        took_s = time.monotonic() - began
        self._next_look[job.id] = began + max(_SHORTEST_PAUSE_S, 10 * took_s)
        if state.state != "queued":
            return state
        if not any(each.is_active for each in states):
            conclude(job)
            return job.state()
        started = _first_start(states)
        if any(each.state == "running" for each in states):
            return state._replace(state="running", started=started, reason=None)
        waiting = next((each.reason for each in states if each.is_active and each.reason), None)
        return state._replace(started=started, reason=state.reason or waiting)

    def is_going(self, job: Job) -> bool:
        if time.monotonic() < self._next_look.get(job.id, 0):
            return job.state().is_active
        return super().is_going(job)

    def is_unheard_of(self, job: Job) -> bool:
        return self._inner.is_unheard_of(job)

    def details(self, job: Job) -> Json:
        assert job.plan.sweep
        tally = {"trials": self._tallies[job.id], "metric": job.plan.sweep.metric}
        return {**self._inner.details(job), **tally}

    def remark(self, job: Job) -> tuple[object, str] | None:
        tally = dict(self._tallies.get(job.id, {}))
        if set(tally) <= {"queued"}:
            has_begun = not job.trial(1).is_waiting_trial()  # since the tally was taken
            return None if has_begun else self._inner.remark(job)
        tally["queued"] = tally.get("queued", 0) + tally.pop("preparing", 0)
        words = ", ".join(f"{count} {state}" for state, count in tally.items() if count)
        return words, f"trials: {words}"

    def deliver_request(self, job: Job) -> None:
        self._inner.deliver_request(job)
        self.state(job)

    def warning(self, job: Job) -> str | None:
        return self._inner.warning(job)

    def has_offspring(self, job: Job) -> bool:
        return self._inner.has_offspring(job)

    def _state_of_trial(self, trial: Job) -> State:
        state = self._ended.get(trial.id) or self._inner.state(trial)
        if not state.is_active:
            self._ended[trial.id] = state
        return state


def _tally(states: Sequence[State]) -> dict[str, int]:
    return dict(sorted(Counter(state.state for state in states).items(), reverse=True))


def _first_start(states: Sequence[State]) -> float | None:
    return min(filter(None, (state.started for state in states)), default=None)


def _outcome(sweep: Job, states: Sequence[State]) -> Outcome:
    unhappy = [state for state in states if state.state != "succeeded"]
    if not unhappy:
        return Outcome("succeeded", 0)
    exit_code = next((code for state in unhappy if (code := state.exit_status)), 0)
    failed = sum(state.state in FAILED_STATES for state in states)
    if sweep.firmest_request() or not failed:
        return Outcome("cancelled", exit_code)
    return Outcome(
        "failed",
        exit_code,
        f"{failed} of {count_of(len(states), 'trial')} failed",
        f"ferry logs {sweep.id}.N for trial N, and ferry rerun --failed {sweep.id}",
    )
