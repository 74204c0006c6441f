"""Detects when an interactive job has been idle for its limit."""

from __future__ import annotations

import glob
import os
import time
from contextlib import suppress

from . import listening

_BUSY_SHARE = 0.02  # of one core
_LONGEST_SAMPLE_S = 10


class Idleness:
    """A job counts as busy when `touch` is called, or while its other processes compute."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._active_at = self._sampled_at = time.monotonic()
        self._processor_s = _processor_s()

    def touch(self) -> None:
        self._active_at = time.monotonic()

    def has_lasted(self) -> bool:
        elapsed_s = time.monotonic() - self._sampled_at
        if elapsed_s < min(self._limit_s / 4, _LONGEST_SAMPLE_S):
            return False
        before, self._processor_s = self._processor_s, _processor_s()
        self._sampled_at += elapsed_s
        if abs(self._processor_s - before) > _BUSY_SHARE * elapsed_s:
            self.touch()
        if time.monotonic() - self._active_at < self._limit_s:
            return False
        listening.note("warning: ending, as nothing has happened for a while; --idle sets how long")
        return True


def _processor_s() -> float:
    """Return the CPU time of the job: the parent shim's descendants, except this process."""
    children: dict[int, list[tuple[int, int]]] = {}
    for path in glob.iglob("/proc/[0-9]*/stat"):
        with suppress(OSError, IndexError), open(path, "rb") as stat:
            pid, fields = int(path.split("/")[2]), stat.read().rpartition(b")")[2].split()
            ticks = fields[13:15] if pid == os.getpid() else fields[11:15]
            children.setdefault(int(fields[1]), []).append((pid, sum(map(int, ticks))))
    family = children.pop(os.getppid(), [])
    for pid, _ in family:
        family += children.pop(pid, [])
    return sum(ticks for _, ticks in family) / os.sysconf("SC_CLK_TCK")
