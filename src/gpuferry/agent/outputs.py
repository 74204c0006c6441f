"""What a job created or changed in its working copy, and what of that has been fetched."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Iterator, Sequence

from gpuferry.agent import files, records, scanning, tree, workspace
from gpuferry.agent.errors import DISK_FULL
from gpuferry.agent.jobs import Job
from gpuferry.agent.pins import Pins, wait_for_cleaning
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.store import Store
from gpuferry.agent.tree import Entry, Tree


def find(job: Job, store: Store) -> Tree:
    """The outputs, with the folders that lead to them. Files are not hashed."""
    baseline, present = workspace.baseline(store, job.plan), scanning.scan(job)
    on_the_way_to_mounts = {parent for path in job.plan.mounts for parent in _parents(path)}
    changed = {
        path
        for path, entry in present.items()
        if path not in on_the_way_to_mounts and _differs(job, path, entry, baseline.get(path))
    }
    # One that is back as it was has to replace the edit that was fetched.
    changed |= {
        path
        for path, *_ in _fetched(job)
        if path in present and path in baseline and not present[path].is_like(baseline[path])
    }
    changed -= {
        p for p, entry in job.task.borrowed().items() if p in changed and entry.is_like(present[p])
    }
    changed.update([parent for path in changed for parent in _parents(path)])
    return {path: present[path] for path in sorted(changed)}


def _fetched(job: Job) -> set[tuple[str, int, int]]:
    fetched: set[tuple[str, int, int]] = set()
    for name in files.names_in(job.path / "fetched"):
        if record := records.read(job.path / "fetched" / name):
            fetched.update(
                (path, size, mtime_ns) for path, (size, mtime_ns) in record["files"].items()
            )
    return fetched


def unfetched(job: Job, store: Store) -> Tree:
    fetched = _fetched(job)
    rest = {
        path: entry
        for path, entry in find(job, store).items()
        if entry.kind in (tree.FILE, tree.UNREADABLE)
        and (path, entry.size, entry.mtime_ns) not in fetched
    }
    return {} if rest and _receipt_for(job, rest).exists() else rest


def mark_fetched(job: Job, versions: Json) -> None:
    """Record the size and time of files that a client has verified and synced."""
    try:
        (job.path / "fetched").mkdir(0o700, exist_ok=True)
        records.write(job.path / "fetched" / _name_of(versions), {"files": versions})
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        # Just when `clean` is needed. An empty file can at least say that the rest has all come.
        rest = unfetched(job, Store(job.root))
        if not _versions_of(rest).items() <= versions.items():
            raise
        _receipt_for(job, rest).touch(0o600)


def _receipt_for(job: Job, outputs: Tree) -> Path:
    return job.path / f"fetched-{_name_of(_versions_of(outputs))}"


def _versions_of(outputs: Tree) -> Json:
    return {path: [entry.size, entry.mtime_ns] for path, entry in outputs.items()}


def _name_of(versions: Json) -> str:
    return files.digest_of(repr(sorted(versions.items())).encode())[:16]


def send(job: Job, channel: Channel, wanted: Sequence[Json]) -> None:
    """Send each file, and then its hash and whether the job may be in the middle of writing it."""
    is_active, began_ns = job.task.state().is_active, time.time_ns()
    being_written = scanning.open_for_writing(job) if is_active else set()
    for request in wanted:
        source = job.task.work / tree.check_path(request["path"])
        try:
            if job.task.work.resolve() / request["path"] != source.resolve():
                raise PermissionError(0, "it is behind a link")
            entry = _send_file(channel, source, request["offset"], request["prefix_digest"])
            touched = source.stat().st_mtime_ns != entry.mtime_ns or entry.mtime_ns >= began_ns
        except (FileNotFoundError, PermissionError) as error:
            channel.send({"problem": error.strerror})
        else:
            unsettled = is_active and (touched or str(source) in being_written)
            channel.send({"entry": entry, "unsettled": unsettled})


def _send_file(channel: Channel, source: Path, offset: int, prefix_digest: str) -> Entry:
    """From `offset`, if the first bytes that the client has still match."""
    info, hasher = source.stat(), files.hash_of(source, offset)
    if hasher.hexdigest() != prefix_digest:
        offset, hasher = 0, files.hash_of(source, 0)
    channel.send({"offset": offset})
    for chunk in files.read_chunks(source, offset, info.st_size):
        hasher.update(chunk)
        channel.send_bytes(chunk)
    return Entry(tree.FILE, info.st_mode, info.st_size, info.st_mtime_ns, hasher.hexdigest())


def freeze(job: Job, store: Store, pins: Pins, *, whole: bool) -> str:
    """Store a tree for a later job: the whole working copy, or outputs and inheritance."""
    pins.add(jobs=[job.id])
    present = scanning.readable(scanning.scan(job))
    if not whole:
        wanted = {*find(job, store), *store.tree_if_intact(job.plan.cargo.inherited)}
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
