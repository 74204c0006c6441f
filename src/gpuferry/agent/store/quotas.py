"""Finds how many more bytes and files this user may put in a folder."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.system import files
from gpuferry.core.system.quantities import format_size

# Use, soft limit, hard limit and grace: for kibibytes, and then for files.
_ROW = re.compile(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+\s+(\d+)\*?\s+(\d+)\s+(\d+)\s")
_TIME_LIMIT_S = 10


class Room(NamedTuple):
    free_bytes: int
    free_files: float  # infinite if the filesystem does not count files
    quota: str = ""  # how much of a personal quota is used, in words


def room_in(folder: Path) -> Room:
    """Ask the filesystem and the quota tools. A project's quota shows as the disk's size."""
    return within_quota(Room(files.free_bytes(folder), files.free_files(folder)), _report(folder))


def within_quota(room: Room, report: str) -> Room:
    """Reduce the room by what `quota` or `lfs quota` has printed."""
    if not (row := _ROW.search(report)):
        return room
    kibibytes, soft, hard, count, soft_count, hard_count = map(int, row.groups())
    free_bytes, free_files, used = room.free_bytes, room.free_files, []
    if most := soft or hard:
        free_bytes = min(free_bytes, max(most - kibibytes, 0) * 1024)
        used.append(f"{format_size(kibibytes * 1024)} of {format_size(most * 1024)}")
    if most := soft_count or hard_count:
        free_files = min(free_files, max(most - count, 0))
        used.append(f"{count:,} of {most:,} files")
    return Room(free_bytes, free_files, ", and ".join(used))


def _report(folder: Path) -> str:
    real = folder.resolve()
    mount = next(str(path) for path in (real, *real.parents) if os.path.ismount(path))
    for command in (
        ["lfs", "quota", "-q", "-u", str(os.getuid()), mount],
        ["quota", "--no-wrap", "--raw-grace", "--verbose", "--filesystem-list", mount],
    ):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT_S
            )
            if _ROW.search(report := os.fsdecode(done.stdout)):
                return report
    return ""
