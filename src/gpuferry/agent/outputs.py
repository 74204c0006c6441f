"""What a job created or changed in its working copy, and what of that has been fetched."""

from __future__ import annotations

import os
from typing import Iterator

from gpuferry.agent import files, records, tree, workspace
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job
from gpuferry.agent.pins import Pins, wait_for_cleaning
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.store import Store
from gpuferry.agent.tree import Entry, Tree


def find(job: Job, store: Store) -> Tree:
    """The outputs, with the folders that lead to them. Files are not hashed."""
    baseline, present = workspace.baseline(store, job.plan), _scan(job)
    on_the_way_to_mounts = {parent for path in job.plan.mounts for parent in _parents(path)}
    changed = {
        path
        for path, entry in present.items()
        if path not in on_the_way_to_mounts and _differs(job, path, entry, baseline.get(path))
    }
    changed.update([parent for path in changed for parent in _parents(path)])
    return {path: present[path] for path in sorted(changed)}


def unfetched(job: Job, store: Store) -> Tree:
    fetched: set[tuple[str, int, int]] = set()
    for name in files.names_in(job.path / "fetched"):
        if record := records.read(job.path / "fetched" / name):
            fetched.update(
                (path, size, mtime_ns) for path, (size, mtime_ns) in record["files"].items()
            )
    return {
        path: entry
        for path, entry in find(job, store).items()
        if entry.kind == tree.FILE and (path, entry.size, entry.mtime_ns) not in fetched
    }


def mark_fetched(job: Job, versions: Json) -> None:
    """Record the size and time of files that a client has verified and synced."""
    name = files.digest_of(repr(sorted(versions.items())).encode())[:16]
    records.write(files.private_folder(job.path / "fetched") / name, {"files": versions})


def send(job: Job, channel: Channel, path: str, offset: int, prefix_digest: str) -> None:
    """Send one file, from `offset` if the client's first bytes still match, then its hash."""
    source = job.task.work / tree.check_path(path)
    try:
        if job.task.work.resolve() / path != source.resolve():
            raise FerryError(f"refused to read {path} through a link")
        before = source.stat()
        hasher = files.hash_of(source, offset)
        if hasher.hexdigest() != prefix_digest:
            offset, hasher = 0, files.hash_of(source, 0)
        channel.send({"offset": offset})
        for chunk in files.read_chunks(source, offset, before.st_size):
            hasher.update(chunk)
            channel.send_bytes(chunk)
        after = source.stat()
    except (FileNotFoundError, PermissionError) as error:
        channel.send({"problem": error.strerror})
        return
    # A file that only grew is a log, and its beginning is good. Any other change may have torn it.
    if after.st_mtime_ns != before.st_mtime_ns and after.st_size <= before.st_size:
        channel.send({"problem": "it was being written"})
    else:
        entry = Entry(tree.FILE, before.st_mode, before.st_size, before.st_mtime_ns)
        channel.send({"entry": entry._replace(content=hasher.hexdigest())})


def freeze(job: Job, store: Store, pins: Pins, *, whole: bool) -> str:
    """Store a tree for a later job: the whole working copy, or outputs and inheritance."""
    pins.add(jobs=[job.id])
    present = _scan(job)
    if not whole:
        wanted = {*find(job, store), *store.tree(job.plan.cargo.inherited)}
        present = {path: entry for path, entry in present.items() if path in wanted}
    frozen = {
        path: entry._replace(content=files.hash_of(job.task.work / path).hexdigest())
        if entry.kind == tree.FILE
        else entry
        for path, entry in present.items()
    }
    content = tree.encode(frozen)
    pins.add(trees=[files.digest_of(content)])
    digest = store.add(content)
    wait_for_cleaning(job.root)
    for path, entry in frozen.items():
        if entry.kind == tree.FILE:
            store.add_copy(job.task.work / path, entry)
    return digest


def _scan(job: Job) -> Tree:
    found: Tree = {}
    mounts = set(job.plan.mounts)
    pending = [""]
    while pending:
        prefix = pending.pop()
        for name, entry in _entries(f"{job.task.work}/{prefix}"):
            path = prefix + name
            if name == "__pycache__" or name.endswith(".egg-info"):
                continue
            if entry.kind == tree.LINK and path in mounts:
                continue
            found[path] = entry
            if entry.kind == tree.FOLDER:
                pending.append(f"{path}/")
    return found


def _entries(folder: str) -> Iterator[tuple[str, Entry]]:
    """A folder's entries, while the job may be deleting them."""
    try:
        listing = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for item in listing:
        try:
            if entry := Entry.from_stat(item.stat(follow_symlinks=False), item.path):
                yield item.name, entry
        except FileNotFoundError:
            continue


def _differs(job: Job, path: str, entry: Entry, original: Entry | None) -> bool:
    if original is None or (entry.kind, entry.size) != (original.kind, original.size):
        return True
    if entry.kind != tree.FILE:
        return entry.content != original.content
    if entry.mtime_ns == original.mtime_ns:
        return False
    try:
        return files.hash_of(job.task.work / path).hexdigest() != original.content
    except OSError:
        return True


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
