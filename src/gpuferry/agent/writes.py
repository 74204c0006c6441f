"""What a job was seen writing: files that a kill cut short, and files outside its sandbox."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterable

from gpuferry.agent import records, scanning, tree
from gpuferry.agent.jobs import Attempt, Job, Task
from gpuferry.agent.processes import Process
from gpuferry.agent.records import Json

_LOOK_S = 10
_MOST_ELSEWHERE = 20
_NOT_FILES = ("/dev", "/proc", "/sys", "/run")


class WriteMonitor:
    """Collects both kinds during one attempt, and records them at its end."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job = job
        self._attempt = attempt
        self._seen: set[str] = set()
        self._open_when_killed: set[str] = set()
        self._look_at = time.monotonic() + 1

    def look_if_due(self, processes: Iterable[Process]) -> None:
        """Catch what native code writes. The job's Python notes its own writes."""
        if time.monotonic() >= self._look_at and len(self._seen) < 1000:
            self._seen |= scanning.written_by(processes)
            self._look_at = time.monotonic() + _LOOK_S

    def before_killing(self, processes: Iterable[Process]) -> None:
        self._open_when_killed |= scanning.written_by(processes)

    def record(self) -> None:
        task = self._job.task
        with suppress(OSError):
            paths = filter(None, (task.path_of(Path(file)) for file in self._open_when_killed))
            versions = {path: _version(task, path) for path in paths}
            cut = {path: version for path, version in versions.items() if version}
            if (outside := self._outside_the_sandbox()) or cut:
                earlier = _read(task)
                record = {
                    "cut_short": {**earlier["cut_short"], **cut},
                    "elsewhere": sorted({*earlier["elsewhere"], *outside})[:_MOST_ELSEWHERE],
                }
                records.write(_record_path(task), record)

    def _outside_the_sandbox(self) -> list[str]:
        """Return the paths that still exist, leaving out devices and hidden caches."""
        noted = []
        with suppress(FileNotFoundError):
            noted = os.fsdecode((self._attempt.path / "elsewhere").read_bytes()).split("\0")
        skipped = (*_NOT_FILES, str(self._job.root.path.resolve()))
        return [
            path
            for path in map(os.path.realpath, filter(os.path.isabs, {*self._seen, *noted}))
            if not (tree.is_under(path, skipped) or "/." in path or "/__pycache__" in path)
            and os.path.exists(path)
        ]


def cut_short(task: Task) -> list[str]:
    """Return the files that were open when the job was killed, and have not been written since."""
    versions = _read(task)["cut_short"]
    return sorted(path for path, version in versions.items() if _version(task, path) == version)


def elsewhere(task: Task) -> list[str]:
    paths: list[str] = _read(task)["elsewhere"]
    return paths


def _read(task: Task) -> Json:
    return records.read(_record_path(task)) or {"cut_short": {}, "elsewhere": []}


def _record_path(task: Task) -> Path:
    """Return a path beside the sandbox, so that a task in the chief's sandbox writes there."""
    return task.sandbox.resolve().with_name("writes.json")


def _version(task: Task, path: str) -> list[int] | None:
    with suppress(OSError):
        info = task.locate(path).stat()
        return [info.st_size, info.st_mtime_ns]
    return None
