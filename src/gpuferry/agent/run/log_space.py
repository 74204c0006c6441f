"""Notices when a job that writes straight to its logs may have lost lines to a full disk.

Native code does not report a failed write, and a shortage can be over before the next look. So disk
space is set aside beyond each log's end. Writes within it cannot fail, and a gap is marked if it
runs low and cannot be renewed. Not every filesystem can do that, so the disk is also probed.
"""

from __future__ import annotations

import ctypes
import errno
import os
import time
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system.errors import DISK_FULL
from gpuferry.core.system.waiting import duration_s

_STREAMS = ("stdout", "stderr")
_RESERVE_BYTES = 64 * 1024
_PROBE_S = duration_s("disk-check", 20)
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE: readers see no change in the file's size


class LogSpace:
    """Reserves room ahead of an attempt's logs, and marks a gap when there is none."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._task = job.task
        self._attempt = attempt
        # Only a Python job writes straight to its logs. For others, the shim sees failed writes.
        self._logs = [attempt.path / name for name in _STREAMS] if job.plan.in_python else []
        self._reserved_to: dict[Path, int] = {}
        self._can_reserve = True
        self._probe_at = time.monotonic() + _PROBE_S

    def poll(self) -> None:
        try:
            for log in self._logs if self._can_reserve else ():
                size = log.stat().st_size
                if size + _RESERVE_BYTES // 2 > self._reserved_to.get(log, 0):
                    _reserve(log, size)
                    self._reserved_to[log] = size + _RESERVE_BYTES
        except OSError as error:
            self._can_reserve = error.errno != errno.EOPNOTSUPP
            if error.errno in DISK_FULL:
                self._attempt.mark_gap()
        if self._logs and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + _PROBE_S
            with suppress(OSError):
                if self._task.disk_is_full():
                    self._attempt.mark_gap()

    def release(self) -> None:
        """Check for a gap, and free the reserved space. The job must have ended."""
        for log, reserved_to in self._reserved_to.items():
            with suppress(OSError):
                if (size := log.stat().st_size) >= reserved_to and self._task.disk_is_full():
                    self._attempt.mark_gap()
                os.truncate(log, size)


def _reserve(log: Path, offset: int) -> None:
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    descriptor = os.open(log, os.O_WRONLY)
    try:
        span = ctypes.c_int64(offset), ctypes.c_int64(_RESERVE_BYTES)
        if fallocate(descriptor, _KEEP_SIZE, *span):
            raise OSError(ctypes.get_errno(), "cannot allocate")
    finally:
        os.close(descriptor)
