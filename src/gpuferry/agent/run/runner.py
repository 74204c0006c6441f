"""The process that answers for a job: it holds the job's claim, and alone writes its state."""

from __future__ import annotations

import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Callable

from gpuferry.agent.store.endings import finish
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import processes
from gpuferry.core.system.errors import from_host_failure
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.wakeup import Wakeup


class _Cancelled(Exception):
    """A request to stop came while no attempt was running."""


class JobRunner(ABC):
    """It keeps nothing that the folder does not say, so it can be replaced at any point."""

    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        self._job = job
        self._wakeup = wakeup
        self._status = job.task.status()
        self._attempt = job.task.last_attempt()
        self._last_note = ""

    @abstractmethod
    def run(self) -> None:
        """Returns when the job has ended, or is in other hands."""

    def leave(self) -> None:
        """Its last act."""
        if self._job.task.status().is_active:
            self._job.task.supervisor.release()

    def _outcome_of(self, failure: Exception) -> Outcome:
        if isinstance(failure, _Cancelled):
            return self._job.cancelled_while_waiting()
        error = from_host_failure(failure, host_name())
        return Outcome(State.FAILED, None, self._job.redact(error.message), error.hint)

    def _finish(self, outcome: Outcome) -> None:
        while self._job.path.exists() and self._job.task.supervisor.is_ours():
            with suppress(OSError):  # a full disk or an absent file server may recover
                finish(self._job, outcome)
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
        self._status = self._status._replace(**changes)
        if self._job.task.supervisor.is_ours():  # else a scheduler has had the last word
            self._job.task.write_status(self._status)

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._attempt.note(text)


def serve(job: Job, make: Callable[[Wakeup], JobRunner]) -> None:
    """Become the job's runner, unless it has one or has ended."""
    wakeup = Wakeup(signal.SIGCHLD, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    is_ours = job.task.supervisor.take() and job.exists() and not job.holds()
    if is_ours and job.task.status().is_active:
        processes.set_name("ferry-supervise")
        processes.adopt_orphans()
        runner = make(wakeup)
        runner.run()
        runner.leave()
