"""Records the files that a kill cut short, and those that a job wrote outside its sandbox."""

from __future__ import annotations

import glob
import os
import re
import stat
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Iterable, Iterator

from gpuferry.agent.store import scanning, working_copy
from gpuferry.agent.store.attempts import Attempt, Task
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.state import WARNING
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json

_POLL_S = 10
_MAX_ELSEWHERE, _MAX_NAMED, _MAX_IN_A_FOLDER = 20, 30, 500
_ABSOLUTE_PATH = r"(?<![\w./:}])(?:~|\$\{?\w+\}?)?/\w[\w./-]*"
_CACHE = re.compile(r"/(\.|__pycache__|torchinductor_)")
_NOT_FILES = ("/dev", "/proc", "/sys", "/run")


class WriteMonitor:
    """Finds an attempt's files that were cut short or written elsewhere, and records them."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job = job
        self._attempt = attempt
        self._seen: set[str] = set()
        self._open_when_killed: set[str] = set()
        self._poll_at = time.monotonic() + 1

    def poll_if_due(self, processes: Iterable[Process]) -> None:
        """Note the files that the job keeps open to write."""
        if time.monotonic() >= self._poll_at and len(self._seen) < 1000:
            inherited = scanning.written_by([Process.current()])  # such as the lock of its lease
            self._seen |= scanning.written_by(processes) - inherited
            self._poll_at = time.monotonic() + _POLL_S

    def before_killing(self, processes: Iterable[Process]) -> None:
        self._open_when_killed |= scanning.written_by(processes)

    def record(self) -> None:
        task = self._job.task
        with suppress(OSError, FerryError):
            for path in working_copy.keep_writes_to_data(self._job):
                self._attempt.note(
                    f"{WARNING}files were written into --data {path}, which later jobs get "
                    f"without them; they are among the outputs as {path}.written"
                )
        with suppress(OSError):
            paths = filter(None, (task.path_of(Path(file)) for file in self._open_when_killed))
            versions = {path: _version(task, path) for path in paths}
            cut = {path: version for path, version in versions.items() if version}
            if (outside := self._outside_the_sandbox()) or cut:
                earlier = _read(task)
                record = {
                    "cut_short": {**earlier["cut_short"], **cut},
                    "elsewhere": sorted({*earlier["elsewhere"], *outside})[:_MAX_ELSEWHERE],
                }
                records.write(_record_path(task), record)

    def _outside_the_sandbox(self) -> list[str]:
        """Return the paths that still exist, leaving out devices and hidden caches."""
        suspects = filter(os.path.isabs, {*self._seen, *self._changed_in_likely_places()})
        skipped = (*_NOT_FILES, str(self._job.root.path.resolve()))
        return [
            path
            for path in map(os.path.realpath, suspects)
            if not (tree.is_under(path, skipped) or _CACHE.search(path)) and os.path.exists(path)
        ]

    def _changed_in_likely_places(self) -> Iterator[str]:
        """Yield the user's changed files in the home, and at the paths that the job mentions.

        Intercepting each write as it happens would slow the job's Python.
        """
        began = (self._attempt.path / "start.json").stat().st_mtime
        for place in [Path.home(), *self._named_paths()]:
            with suppress(OSError):
                # The last part of a name may be filled in as the job runs, as in `run-{seed}`.
                pattern = "*" if place.is_dir() else f"{glob.escape(place.name)}*"
                found = (place if place.is_dir() else place.parent).glob(pattern)
                for path in islice(found, _MAX_IN_A_FOLDER):
                    info = path.lstat()
                    # In the home only files count, since other programs change its folders.
                    may_count = place != Path.home() or stat.S_ISREG(info.st_mode)
                    if may_count and info.st_mtime >= began and info.st_uid == os.geteuid():
                        yield str(path)

    def _named_paths(self) -> list[Path]:
        plan = self._job.plan
        texts = [*plan.command, *plan.setup, *plan.variables.values()]
        if script := plan.spec.get("program", {}).get("path"):
            with suppress(OSError):
                texts.append(self._job.task.locate(script).read_text(errors="replace"))
        mentions = dict.fromkeys(re.findall(_ABSOLUTE_PATH, " ".join(texts)))
        paths = (os.path.expanduser(os.path.expandvars(mention)) for mention in mentions)
        return [Path(path) for path in islice(filter(os.path.isabs, paths), _MAX_NAMED)]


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
    """Return the record's path, beside the real sandbox, so tasks that share one share this."""
    return task.sandbox.resolve().with_name("writes.json")


def _version(task: Task, path: str) -> list[int] | None:
    with suppress(OSError):
        info = task.locate(path).stat()
        return [info.st_size, info.st_mtime_ns]
    return None
