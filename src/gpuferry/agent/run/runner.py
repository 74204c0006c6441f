"""The base of every process that is in charge of a job: a supervisor, a stager or a node."""

from __future__ import annotations

import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Callable

from gpuferry.agent.store import endings
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import processes
from gpuferry.core.system.errors import FerryError, from_host_failure
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup


class _Cancelled(Exception):
    """A request to stop came while no attempt was running."""


class NodeFault(FerryError):
    """The job cannot start on this machine, and might on another."""


class JobRunner(ABC):
    """Holds a job's lock, and so is the only writer of its status.

    A runner keeps nothing that the job's folder does not say, so it can be replaced at any point.
    """

    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        self.job = job
        self.wakeup = wakeup
        self.status = job.task.status()
        self.attempt = job.task.last_attempt()
        self._last_note = ""

    @abstractmethod
    def run(self) -> None:
        """Work until the job has ended, or is left to a queue."""

    def leave(self) -> None:
        """Release the job's lock if the job is still active."""
        if self.job.task.status().is_active:
            self.job.task.supervisor.release()

    def outcome_of(self, failure: Exception) -> Outcome:
        if isinstance(failure, _Cancelled):
            return self.job.cancelled_while_waiting()
        error = from_host_failure(failure, host_name())
        reason, may_retry = self.job.secrets.redact(error.message), isinstance(error, NodeFault)
        return Outcome(State.FAILED, None, reason, error.hint, may_retry)

    def finish(self, outcome: Outcome) -> None:
        self.insist(lambda: endings.finish(self.job, outcome))

    def insist(self, write: Callable[[], None]) -> None:
        """Repeat a write until it succeeds, since a full disk or a file server may recover."""
        while self.job.path.exists() and self.job.task.supervisor.is_ours():
            with suppress(OSError):
                write()
                return
            time.sleep(5)

    def pause(self, seconds: float) -> None:
        """Sleep until a signal comes, for `seconds` at most. Raise if the job is to stop."""
        self.job.task.supervisor.beat()
        if seconds:
            self.wakeup.sleep(seconds)
        if self.job.is_asked_to_stop():
            raise _Cancelled

    def sleep(self, seconds: float) -> None:
        """Sleep for all of `seconds`. Raise if the job is to stop."""
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            self.pause(min(left_s, 1))

    def update(self, **changes: Any) -> None:
        self.status = self.status._replace(**changes)
        if self.job.task.supervisor.is_ours():  # else a controller has declared the job ended
            self.job.task.write_status(self.status)

    def note(self, text: str) -> None:
        """Write a note for whoever follows the job, unless it repeats the last note."""
        if text != self._last_note:
            self._last_note = text
            self.attempt.note(self.job.secrets.redact(text))


def serve(job: Job, make: Callable[[Wakeup], JobRunner]) -> None:
    """Become the job's runner, unless it has one or has ended."""
    wakeup = Wakeup(signal.SIGCHLD, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    is_ours = job.task.supervisor.take() and job.exists() and not job.holds.active()
    if is_ours and job.task.status().is_active:
        processes.set_name("ferry-supervise")
        processes.adopt_orphans()
        runner = make(wakeup)
        runner.run()
        runner.leave()
