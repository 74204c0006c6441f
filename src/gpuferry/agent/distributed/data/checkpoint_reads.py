"""Follows which of the chief's files an evaluator has opened, through inotify(7)."""

from __future__ import annotations

import ctypes
import os
import re
import struct
import threading
from contextlib import suppress
from pathlib import Path

_OPENED, _RENAMED_TO = 0x20, 0x80
_EVENT = struct.Struct("iIII")  # the watch, what happened, a cookie, the length of the name


class CheckpointReads:
    """Knows whether the evaluator has yet to open the latest checkpoint.

    A checkpoint is whatever the evaluator reads. Files whose names differ only in their numbers are
    a series. The evaluator is behind if it has opened some file of a series, but not the latest.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._events: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, Path] = {}
        self._delivered: set[Path] = set()
        self._unread: dict[str, Path] = {}  # by series: its latest file
        self._followed: set[str] = set()
        self._lock = threading.Lock()

    def expect(self, file: Path) -> None:
        """Note a file that is about to be renamed into place."""
        with self._lock:
            self._catch_up()
            folder, mask = os.fsencode(file.parent), _OPENED | _RENAMED_TO
            self._folders[self._libc.inotify_add_watch(self._events, folder, mask)] = file.parent
            self._delivered.add(file)

    def is_behind(self) -> bool:
        """Say whether the evaluator has yet to open the latest checkpoint, or any file at all."""
        with self._lock:
            self._catch_up()
            if not self._followed:
                return bool(self._delivered)
            return not self._followed.isdisjoint(self._unread)

    def _catch_up(self) -> None:
        with suppress(OSError):  # raised when no events are left
            while events := os.read(self._events, 64 * 1024):
                while events:
                    watch, mask, _, length = _EVENT.unpack_from(events)
                    name, events = events[_EVENT.size :][:length], events[_EVENT.size + length :]
                    if watch in self._folders:
                        self._take(self._folders[watch] / os.fsdecode(name.rstrip(b"\0")), mask)

    def _take(self, file: Path, mask: int) -> None:
        if file not in self._delivered:
            return
        series = re.sub(r"\d+", "#", str(file))
        if mask & _RENAMED_TO:
            self._unread[series] = file
        elif mask & _OPENED:
            self._followed.add(series)
            if self._unread.get(series) == file:
                del self._unread[series]
