"""Handing out a sweep's trials. One that waits has neither a process nor a folder."""

from __future__ import annotations

import os
from collections import deque

from gpuferry.agent import files, sweeps
from gpuferry.agent.custody import Custody
from gpuferry.agent.jobs import Job, State


class Feeder:
    def __init__(self, sweep: Job, custody: Custody) -> None:
        assert sweep.plan.sweep
        self._sweep = sweep
        self._custody = custody
        # Where no GPU sets a limit, the processors do.
        natural_limit = None if sweep.plan.gpus.number else len(os.sched_getaffinity(0))
        self._limit = sweep.plan.sweep.max_parallel or natural_limit
        trials = sweep.trials()
        self._begun = [trial for trial in trials if trial.task.has_state()]
        self._waiting = deque(trial for trial in trials if not trial.task.has_state())
        self.is_done = False

    def tend(self) -> None:
        """Revive trials that have lost their supervisor, and end the sweep when it is over."""
        self._begun = [trial for trial in self._begun if self._custody.state(trial).is_active]
        if not self._sweep.exists() or self._sweep.firmest_request():
            self._waiting.clear()
        if not (self.peek() or self._begun):
            self.is_done = True
            sweeps.conclude(self._sweep)

    @property
    def room(self) -> int:
        """How many trials may start now."""
        if self._limit is None:
            return len(self._waiting)
        return max(min(len(self._waiting), self._limit - len(self._begun)), 0)

    def peek(self) -> Job | None:
        while self._waiting and not self._waiting[0].state().is_active:  # cancelled by itself
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None

    def next_trial(self) -> Job | None:
        """From here on it is a job like any other, which needs a supervisor."""
        if trial := self.peek():
            files.private_folder(trial.task.path)
            trial.task.write_state(State())
            self._begun.append(self._waiting.popleft())
        return trial
