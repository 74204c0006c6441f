"""Requests to interrupt, cancel or kill a job.

Each is an empty file, which can be made from any host and on a full disk.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable

from gpuferry.agent.store.attempts import Attempt, Task
from gpuferry.core.model.state import INTERRUPT, REQUESTS
from gpuferry.core.system import files


class StopRequests:
    """The requests that a job or one task has had."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def make(self, what: str) -> None:
        assert what in REQUESTS
        files.private_folder(self._folder)
        self._file(what).touch(0o600)

    def drop(self, what: str) -> None:
        self._file(what).unlink(missing_ok=True)

    def drop_all(self) -> None:
        for what in REQUESTS:
            self.drop(what)

    def strongest(self) -> str | None:
        return max(self._pending(), key=REQUESTS.index, default=None)

    def made_at(self, what: str) -> float:
        """Return when the request was made, or the present time if it has gone."""
        with suppress(FileNotFoundError):
            return self._file(what).stat().st_mtime
        return time.time()

    def take_interrupt(self, attempt: Attempt) -> None:
        """Mark the interrupt as delivered, so that it is delivered once and another can follow."""
        os.replace(self._file(INTERRUPT), attempt.interruption)

    def _pending(self) -> list[str]:
        # List the folder, since NFS revalidates a listing but caches a failed lookup.
        names = files.names_in(self._folder)
        return [what for what in REQUESTS if self._file(what).name in names]

    def _file(self, what: str) -> Path:
        return self._folder / f"request-{what}"


class SweepStopRequests(StopRequests):
    """A sweep's requests. Each running trial gets an interrupt of its own, to take once."""

    def __init__(self, folder: Path, running: Callable[[], Iterable[StopRequests]]) -> None:
        super().__init__(folder)
        self._running = running

    def make(self, what: str) -> None:
        if what == INTERRUPT:
            for trial in self._running():
                trial.make(INTERRUPT)
        super().make(what)


class TrialStopRequests(StopRequests):
    """A trial's requests and its sweep's, whose interrupt counts only until the trial starts."""

    def __init__(self, folder: Path, of_sweep: StopRequests, task: Task) -> None:
        super().__init__(folder)
        self._of_sweep = of_sweep
        self._task = task

    def made_at(self, what: str) -> float:
        return super().made_at(what) if self._file(what).exists() else self._of_sweep.made_at(what)

    def _pending(self) -> list[str]:
        own, inherited = super()._pending(), self._of_sweep.strongest()
        if inherited and (inherited != INTERRUPT or not self._task.last_attempt().start()):
            return [*own, inherited]
        return own
