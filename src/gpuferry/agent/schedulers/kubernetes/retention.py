"""Decides whether the holder pod is still needed, and removes earlier holders' locks."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable

from gpuferry.agent.distributed.node.tasks import writers_of
from gpuferry.agent.store import outputs, pins
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job, NodeTask
from gpuferry.agent.store.root import Root
from gpuferry.core.model import kubernetes
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.processes import Process

_RETIRED = Path("/dev/shm/ferry-retired")  # in memory, so the mark vanishes with the pod
_REMOVAL_S = 60  # after this long, the client that retired the holder is assumed killed


def has_own_claim() -> bool:
    """Say whether this is a holder whose files are on a volume that ferry claimed for it."""
    return kubernetes.SERVICE_ADDRESS in os.environ


def holder_started() -> float:
    """Return when this holder took over its claim, or 0 in any other pod."""
    if not (has_own_claim() and (first := Process.find(1))):
        return 0
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - first.start / os.sysconf("SC_CLK_TCK")
    return time.time() - age_s


def is_holder_needed(root_path: str) -> bool:
    """Say whether a job's pods need this holder, or removing it would lose unfetched files."""
    root = Root(Path(root_path))
    of_later_releases: list[str] = []
    for job in Job.each(root, on_newer=of_later_releases.append):
        if not job.plan.is_node and job.status().is_active:
            return True
        if not has_own_claim() and any(_is_unfetched(part) for part in writers_of(job)):
            return True
    return bool(of_later_releases)


def retire(root: Root, *, is_disposable: Callable[[], bool]) -> bool:
    """Make the holder refuse new jobs if nothing needs it, and return whether this call did.

    Only the caller that gets True may remove the holder.
    """
    with pins.blocking_uploads(root):
        if is_retired() or pins.live_pins(root) or not is_disposable():
            return False
        _RETIRED.touch()
    return True


def is_retired() -> bool:
    with suppress(FileNotFoundError):
        return time.time() - _RETIRED.stat().st_mtime < _REMOVAL_S
    return False


def drop_stale_locks(root: Root) -> None:
    """Remove the pins and marks of earlier holders, which would hold up `clean` for days."""
    started = holder_started()
    earlier_pins = (root.pins / name for name in files.names_in(root.pins))
    marks = (path for path in root.jobs.glob("*/*/.*") if tempfiles.is_temporary(path.name))
    for path in (*earlier_pins, *marks) if started else ():
        with suppress(FileNotFoundError):
            if path.is_file() and path.stat().st_mtime < started:
                path.unlink()


def _is_unfetched(job: Job) -> bool:
    logs = job.task.path.glob("attempts/*/std*")
    # A task's lines are also in the log of its whole job.
    has_logs = not isinstance(job, NodeTask) and any(log.stat().st_size for log in logs)
    if has_logs and not job.logs_receipt.exists():
        return True
    return bool(outputs.unfetched(job, BlobStore(job.root)))
