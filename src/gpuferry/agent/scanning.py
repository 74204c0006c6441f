"""What is in a job's working copy right now, while the job may be changing it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from gpuferry.agent import tree
from gpuferry.agent.jobs import Job
from gpuferry.agent.tree import Entry, Tree


def scan(job: Job) -> Tree:
    """All but its mounts and Python's by-products. Files are not hashed."""
    found: Tree = {}
    mounts = set(job.plan.mounts)
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            listing = list(_entries(f"{job.task.work}/{prefix}"))
        except PermissionError:
            found[prefix[:-1]] = Entry(tree.UNREADABLE)
            continue
        for name, entry in listing:
            path = prefix + name
            is_by_product = name == "__pycache__" or name.endswith(".egg-info")
            if not is_by_product and not (entry.kind == tree.LINK and path in mounts):
                found[path] = _relative(entry, job.task.work, path)
                if entry.kind == tree.FOLDER:
                    pending.append(f"{path}/")
    return found


def readable(content: Tree) -> Tree:
    return {path: entry for path, entry in content.items() if entry.kind != tree.UNREADABLE}


def open_for_writing(job: Job) -> set[str]:
    """The files that the job's processes on this host have open to write."""
    found = set()
    for process in job.task.last_attempt().processes():
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(OSError):
                if descriptor.lstat().st_mode & 0o200:  # the link's mode shows how it was opened
                    found.add(os.readlink(descriptor))
    return found


def _relative(entry: Entry, work: Path, path: str) -> Entry:
    """`ln -s $PWD/epoch9 best` has to mean the same in a copy of the folder."""
    if entry.kind != tree.LINK or not tree.is_under(entry.content, [str(work)]):
        return entry
    return entry._replace(content=os.path.relpath(entry.content, (work / path).parent))


def _entries(folder: str) -> Iterator[tuple[str, Entry]]:
    try:
        listing = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for item in listing:
        with suppress(FileNotFoundError):
            if entry := Entry.from_stat(item.stat(follow_symlinks=False), item.path):
                yield item.name, entry
