"""Notices that a site has purged old files from a folder that ferry would use again.

Checking every file would take many seconds on a file server. So a folder's record names a few
witnesses: its oldest file, which a purge by age takes first, and a sample of the rest, most of
which no job reads, for a purge by last use.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

_SAMPLED_FILES = 48


def choose_witnesses(folder: Path) -> list[str]:
    inside = (
        f"{parent}/{name}"
        for parent, _, names in os.walk(folder)
        if parent != str(folder) and not parent.endswith("/__pycache__")
        for name in names
    )
    if not (paths := sorted(inside)):
        return []
    oldest = min(paths, key=lambda path: os.lstat(path).st_mtime)
    sample = paths[:: len(paths) // _SAMPLED_FILES + 1]
    return [os.path.relpath(path, folder) for path in (oldest, *sample)]


def has_lost_any(folder: Path, witnesses: Sequence[str]) -> bool:
    return not all(os.path.lexists(f"{folder}/{path}") for path in witnesses)
