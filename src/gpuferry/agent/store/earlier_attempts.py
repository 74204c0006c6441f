"""Keeps an attempt's outputs while the next runs, since a script may start over and overwrite them.

The copies are the working copy of a task `attempt-N`, so they are fetched like any task's outputs.
"""

from __future__ import annotations

import os
from contextlib import suppress

from gpuferry.agent.store import outputs, scanning
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError

_MOST_BYTES = 10**9  # for all of a job's attempts together
_MOST_FILES = 2000
_ROLE = "attempt"


def numbers(job: Job) -> list[int]:
    """Return the attempts of which files are kept."""
    names = (name.partition("-") for name in files.names_in(job.path))
    return sorted(int(number) for role, _, number in names if role == _ROLE)


def keep(job: Job, number: int) -> None:
    """Copy the outputs that attempt `number` left, smallest first, within the size limits."""
    if number in numbers(job):
        return
    used = sum(tree.total_size(scanning.scan(_copies_of(job, other))) for other in numbers(job))
    room = min(_MOST_BYTES - used, files.free_bytes(job.path) // 10)
    # Copy under a draft name, so that a half-made copy is never taken for a checkpoint.
    draft = Job.open(job.root, f"{job.id}:draft-0").task
    files.remove(draft.path)
    found = [
        row for row in outputs.find(job, BlobStore(job.root)).items() if row[1].kind == tree.FILE
    ]
    try:
        for path, entry in sorted(found, key=lambda row: row[1].size)[:_MOST_FILES]:
            if (room := room - entry.size) < 0:
                break
            files.private_folder(draft.work)
            source, target = job.task.locate(path), draft.make_place(path)
            with suppress(PermissionError, FileNotFoundError):
                files.copy_file(source, target, entry.size, entry.mode, entry.mtime_ns)
        draft.path.rename(_copies_of(job, number).task.path)
    except (OSError, FerryError):  # the retry needs the disk space more than the copies do
        files.remove(draft.path)


def drop_unchanged(job: Job, number: int) -> int:
    """Remove the copies of files that are unchanged or only appended to. Return how many stay."""
    copies, staying = _copies_of(job, number), 0
    for path, entry in scanning.scan(copies).items():
        if entry.kind == tree.FILE:
            if _begins_with(str(job.task.locate(path)), str(copies.task.locate(path))):
                copies.task.locate(path).unlink()
            else:
                staying += 1
    if not staying:
        files.remove(copies.task.path)
    return staying


def _copies_of(job: Job, number: int) -> Job:
    return Job.open(job.root, f"{job.id}:{_ROLE}-{number}")


def _begins_with(path: str, copy: str) -> bool:
    with suppress(OSError):
        now, then = os.stat(path), os.stat(copy)
        if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
            return True
        return files.hash_of(path, then.st_size).digest() == files.hash_of(copy).digest()
    return False
