"""The process that answers for a job: it holds the job's claim, and alone writes its state."""

from __future__ import annotations

import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Callable

from gpuferry.agent import processes
from gpuferry.agent.errors import from_host_failure
from gpuferry.agent.jobs import Job, Outcome
from gpuferry.agent.naming import host_name
from gpuferry.agent.wakeup import Wakeup


class _Cancelled(Exception):
    """A request to stop came while no attempt was running."""


class Steward(ABC):
    """It keeps nothing that the folder does not say, so it can be replaced at any point."""

    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        self._job = job
        self._wakeup = wakeup
        self._state = job.task.state()
        self._attempt = job.task.last_attempt()
        self._last_note = ""

    @abstractmethod
    def run(self) -> None:
        """Returns when the job has ended, or is in other hands."""

    def leave(self) -> None:
        """Its last act."""
        if self._job.task.state().is_active:
            self._job.task.supervisor.release()

    def _outcome_of(self, failure: Exception) -> Outcome:
        if isinstance(failure, _Cancelled):
            return self._job.cancelled_while_waiting()
        error = from_host_failure(failure, host_name())
        return Outcome("failed", None, self._job.redact(error.message), error.hint)

    def _finish(self, outcome: Outcome) -> None:
        while self._job.path.exists() and self._job.task.supervisor.is_ours():
            with suppress(OSError):  # a full disk or an absent file server may recover
                self._job.finish(outcome)
                return
            time.sleep(5)

    def _pause(self, seconds: float) -> None:
        """For up to `seconds`. Raises if the job is to stop."""
        self._job.task.supervisor.beat()
        if seconds:
            self._wakeup.sleep(seconds)
        if self._job.firmest_request():
            raise _Cancelled

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            self._pause(min(left_s, 1))

    def _update(self, **changes: Any) -> None:
        self._state = self._state._replace(**changes)
        if self._job.task.supervisor.is_ours():  # else a scheduler has had the last word
            self._job.task.write_state(self._state)

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._attempt.note(text)


def serve(job: Job, make: Callable[[Wakeup], Steward]) -> None:
    """Become the job's steward, unless it has one or has ended."""
    wakeup = Wakeup(signal.SIGCHLD, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    is_ours = job.task.supervisor.take() and job.exists() and not job.holds()
    if is_ours and job.task.state().is_active:
        processes.set_name("ferry-supervise")
        processes.adopt_orphans()
        steward = make(wakeup)
        steward.run()
        steward.leave()
