"""A `print` to the job's log must not end a training because the disk is full."""

import errno
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any


def forgive_full_disk(log_folder: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            is_log = os.path.dirname(os.readlink(f"/proc/self/fd/{stream.fileno()}")) == log_folder
        except (AttributeError, OSError):
            continue
        if is_log:
            _forgive(getattr(stream.buffer, "raw", stream.buffer))


def _forgive(file: "Any") -> None:
    write = file.write

    def write_or_drop(data: bytes) -> "Any":
        try:
            return write(data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return memoryview(data).nbytes

    file.write = write_or_drop
