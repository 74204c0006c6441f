"""Records which project files a worker has read, so that an edit to one replaces the worker."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import stat
import sys
import tempfile
from contextlib import suppress
from typing import Any, Collection, Iterator, Sequence


class ReadLog:
    """The process that makes the calls writes this log, and its parent reads it."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = tuple(f"{folder}/" for folder in folders)
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        self._offset = 0
        self._opened: set[str] = set()

    def record_this_process(self) -> None:
        """From now on, log each file of the project that Python imports or opens to read."""
        seen: set[str] = set()

        @functools.lru_cache(maxsize=4096)
        def is_watched(folder: str) -> bool:
            return f"{os.path.realpath(folder)}/".startswith(self._folders)

        def on_event(event: str, details: tuple[Any, ...]) -> None:
            if event != "open" or isinstance(details[0], int):
                return
            with suppress(OSError, TypeError, ValueError):
                path = os.path.abspath(os.fsdecode(details[0]))
                is_read = not details[2] & (os.O_WRONLY | os.O_TRUNC)
                if is_read and path not in seen and is_watched(os.path.dirname(path)):
                    os.write(self._descriptor, os.fsencode(path) + b"\0")
                    seen.add(path)

        sys.addaudithook(on_event)

    def first_used(self, paths: Collection[str], pid: int) -> str | None:
        """Return one of `paths` that was logged, or that the process or a descendant holds open."""
        if not paths:
            return None
        self._catch_up()
        held = set(_held_by(pid))
        return next((path for path in paths if path in self._opened or path in held), None)

    def _catch_up(self) -> None:
        unread = os.fstat(self._descriptor).st_size - self._offset
        *names, _ = os.pread(self._descriptor, unread, self._offset).split(b"\0")
        for name in names:
            self._offset += len(name) + 1
            path = os.fsdecode(name)
            with suppress(ValueError):  # an import from cached bytecode does not open the source
                path = importlib.util.source_from_cache(path)
            self._opened.add(os.path.realpath(path))
            # A symlink in the path may be given another target.
            while path != os.path.dirname(path):
                folder, last = os.path.split(path)
                if os.path.islink(path):
                    self._opened.add(os.path.join(os.path.realpath(folder), last))
                path = folder


def _held_by(pid: int) -> Iterator[str]:
    """Yield the files that a process and its descendants have mapped, or have open to read."""
    for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError):
            if os.lstat(descriptor).st_mode & stat.S_IRUSR:  # the mode shows how it was opened
                yield os.readlink(descriptor)
    for line in _content_of(f"/proc/{pid}/maps").splitlines():
        yield line[line.find("/") :]
    for children in glob.glob(f"/proc/{pid}/task/*/children"):
        for child in _content_of(children).split():
            yield from _held_by(int(child))


def _content_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:  # the process has ended
        return ""
