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
            _forgive(getattr(stream.buffer, "raw", stream.buffer), os.path.join(log_folder, "gap"))


def _forgive(file: "Any", gap_mark: str) -> None:
    write = file.write

    def write_or_drop(data: bytes) -> "Any":
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:  # unbuffered, Python would not notice that only a part has fitted
                rest = rest[write(rest) :]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _touch(gap_mark)
        return len(whole)

    file.write = write_or_drop


def _touch(path: str) -> None:
    try:  # noqa: SIM105  # since importing `contextlib` is slow too
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        pass
