"""The index, kept in memory for views that stay open. The newest jobs are read first."""

import os
import threading
from contextlib import suppress

from gpuferry.agent.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob


class Catalogue:
    def __init__(self) -> None:
        self.total = 0  # also those that have not been read yet
        self._loaded: dict[str, tuple[int, KnownJob | None]] = {}  # by file, with its time
        self.unconfirmed: list[KnownJob] = []  # by their hosts
        self._jobs: list[KnownJob] = []
        self._reading = threading.Lock()

    def jobs(self, at_most_new: int | None = None) -> list[KnownJob]:
        """The active ones, and then the newest first. It reads no more files than that."""
        with self._reading, suppress(FileNotFoundError):
            self._catch_up(at_most_new)
        return self._jobs

    def _catch_up(self, at_most_new: int | None) -> None:
        present = {e.name: _time_of(e) for e in os.scandir(index.folder()) if e.name[0] != "."}
        changed = [name for name in present if self._loaded.get(name, (0,))[0] != present[name]]
        if not changed and len(present) == len(self._loaded):
            return
        for name in sorted(changed, key=present.__getitem__, reverse=True)[:at_most_new]:
            self._loaded[name] = present[name], _load(name)
        self._loaded = {name: each for name, each in self._loaded.items() if name in present}
        confirmed = [job for _, job in self._loaded.values() if job and job.report]
        self.unconfirmed = [job for _, job in self._loaded.values() if job and not job.report]
        self._jobs = sorted(confirmed, key=lambda job: (job.is_active, job.submitted), reverse=True)
        self.total = len(present) - len(self._loaded) + len(confirmed)


def _time_of(entry: "os.DirEntry[str]") -> int:
    with suppress(FileNotFoundError):
        return entry.stat().st_mtime_ns
    return 0


def _load(name: str) -> KnownJob | None:
    with suppress(FerryError, OSError, KeyError, TypeError):  # a later release's, or damaged
        return index.load(name.removesuffix(".json"))
    return None
