"""What killed processes have left on a host, and nothing will ever read."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Container, Iterator

from gpuferry.agent.queue.ledger import F_OFD_GETLK, FLOCK, Ledger
from gpuferry.agent.queue.waitlist import PARKED, PREPARING
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, tempfiles


def abandoned_drafts(root: Root) -> Iterator[Path]:
    """Those inside a job's folder go with the job."""
    for folder in (root.path, root.path / "agents", root.data, root.prefetched, root.partial):
        yield from tempfiles.abandoned_in(folder)
    for folder in (root.pins, root.locks, root.queues, root.slurm, root.node_facts):
        yield from tempfiles.abandoned_in(folder, depth=3)


def ruins(root: Root, known: Container[str], active: tuple[str, ...]) -> Iterator[Path]:
    """Folders of jobs that were half made or half removed. For when no job is being sent."""
    for name in files.names_in(root.jobs):
        group = root.jobs / name
        # An active job may be making the folders of its nodes.
        if name in known or name.startswith(active) or (group / "0" / "job.json").exists():
            continue
        if not (tempfiles.is_marked(group, "0") or tempfiles.is_marked(group / "0", "job.json")):
            yield group


def stale_tickets(root: Root, ended: Container[str]) -> Iterator[Path]:
    for stage in (PREPARING, PARKED):
        for ticket in root.queues.glob(f"*/jobs/*{stage}"):
            group = ticket.name.partition(".")[0]
            if group in ended or not (root.jobs / group / "0" / "job.json").exists():
                yield ticket


def in_ledger() -> Iterator[Path]:
    """Reading the ledger drops the entries that have lapsed, but not halves of one."""
    ledger = Ledger()
    ledger.snapshot()
    for folder in ledger.own_folders():
        yield from tempfiles.abandoned_in(folder)
        for lock in folder.glob("*.lock"):
            with suppress(OSError), open(lock, "rb") as file:
                asked = FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0)
                kind = FLOCK.unpack(fcntl.fcntl(file, F_OFD_GETLK, asked))[0]
                if kind == fcntl.F_UNLCK and not os.path.lexists(lock.with_suffix(".json")):
                    yield lock
