"""Copies changed files between a pod and the holder, in rounds.

A round takes effect only once it has arrived whole. A file that is being written waits for a
later round, unless it is a log, so half a checkpoint is never copied.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Callable, Container, Mapping, NamedTuple, Sequence

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.file_stream import (
    FileReceiver,
    read_range,
    resume_file,
    send_file,
    write_chunks,
)
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records, tempfiles

_TICK_NS = 20 * 10**6  # two writes this close together can leave the same ctime
# Files that a job keeps open and appends to for its whole run.
_ADDED_TO = re.compile(r"\.(csv|tsv|log|out|txt|jsonl)$|\.tfevents\.")


class Round(NamedTuple):
    """What one call of `send` delivered."""

    copied: Tree  # with the hashes of all but logs
    is_whole: bool  # no file was left for a later round
    ctimes_ns: Mapping[str, int]  # of the files that were copied, as they were opened


class Copies:
    """The sender's record of what the receiver has.

    A job can rewrite a file and keep its size and mtime, so the original's ctime is kept too.
    """

    def __init__(self, top: Path) -> None:
        self.entries: Tree = {}
        self._top = top
        self._ctimes_ns: dict[str, int] = {}

    def outdated(self, present: Tree) -> Tree:
        """Return those of the sender's entries that have to be sent."""
        return {path: entry for path, entry in present.items() if not self._has(path, entry)}

    def add_sent(self, sent: Round, removed: Sequence[str] = ()) -> None:
        for path in (*sent.copied, *removed):
            self._ctimes_ns.pop(path, None)
        for path in removed:
            self.entries.pop(path, None)
        self.entries.update(sent.copied)
        self._ctimes_ns.update(sent.ctimes_ns)

    def add_received(self, received: Tree) -> None:
        """Record files that have just come from the other side, before anything can change them."""
        self.entries.update(received)
        self._ctimes_ns.update({path: self._ctime_ns(path) for path in received})

    def reconcile(self, listing: Tree) -> None:
        """Believe the receiver's own listing wherever it disagrees with this record."""
        for path in {*self.entries, *listing}:
            if path not in listing:
                self.entries.pop(path, None)
            elif _differs(listing[path], self.entries.get(path)):
                self.entries[path] = listing[path]
                self._ctimes_ns.pop(path, None)

    def _has(self, path: str, entry: Entry) -> bool:
        if _differs(entry, self.entries.get(path)):
            return False
        return entry.kind != tree.FILE or self._ctimes_ns.get(path) == self._ctime_ns(path)

    def _ctime_ns(self, path: str) -> int:
        with suppress(OSError):
            return os.lstat(f"{self._top}/{path}").st_ctime_ns
        return -1


def _differs(entry: Entry, copy: Entry | None) -> bool:
    if copy is None or entry.kind != tree.FILE:
        return copy is None or not entry.is_like(copy)
    return (entry.kind, entry.size, entry.mtime_ns) != (copy.kind, copy.size, copy.mtime_ns)


def send(
    channel: Channel,
    top: Path,
    changed: Tree,
    copies: Mapping[str, Entry],
    *,
    is_log: Callable[[str], bool] = lambda _: False,
    being_written: Container[str] = (),
) -> Round:
    """Send a round's entries. A file's trailer has no entry if it changed while it was read."""
    copied, ctimes_ns, is_whole = {}, {}, True
    # The oldest first, since the file that names the latest checkpoint is written last.
    for path in sorted(changed, key=lambda path: (changed[path].mtime_ns, path)):
        entry: Entry | None = changed[path]
        if changed[path].kind == tree.FILE:
            entry = None
            with suppress(FileNotFoundError, PermissionError), open(top / path, "rb", 0) as file:
                ctime_ns = os.fstat(file.fileno()).st_ctime_ns
                is_fresh = abs(time.time_ns() - ctime_ns) < _TICK_NS
                source = _Source(file, changed[path], ctime_ns, copies.get(path), is_log(path))
                entry = source.send(channel, path, is_open=str(top / path) in being_written)
                # A file changed just now could change again unnoticed, so the next round checks it.
                if entry and not is_fresh:
                    ctimes_ns[path] = ctime_ns
        else:
            channel.send({"path": path, "entry": entry})
        if entry:
            copied[path] = entry
        else:
            is_whole = False
    return Round(copied, is_whole, ctimes_ns)


def conclude(channel: Channel, removed: Sequence[str] = ()) -> None:
    """End a round, naming the paths that the receiver is to delete."""
    channel.send({"removed": removed})


class _Source(NamedTuple):
    file: BinaryIO  # kept open, so that a rename over it does no harm
    listed: Entry
    ctime_ns: int
    copy: Entry | None
    is_log: bool  # one of ferry's logs, which only grow, so only the new part is read

    def send(self, channel: Channel, path: str, *, is_open: bool) -> Entry | None:
        may_grow = self.is_log or (is_open and bool(_ADDED_TO.search(path)))
        if (is_open and not may_grow) or not self._is_as_listed(may_grow):
            return None
        size, copy = self.listed.size, self.copy or Entry(tree.FILE)
        if self.is_log:
            offset, digest = copy.size if copy.size <= size else 0, ""
            end = send_file(channel, read_range(self.file, offset, size), offset, path=path)
        else:
            end, digest = resume_file(channel, self.file, size, copy.size, copy.content, path=path)
        is_intact = end == size and self._is_as_listed(may_grow)
        entry = self.listed._replace(content=digest) if is_intact else None
        channel.send({"entry": entry})
        return entry

    def _is_as_listed(self, may_grow: bool) -> bool:
        now = os.fstat(self.file.fileno())
        is_same = (now.st_size, now.st_mtime_ns) == (self.listed.size, self.listed.mtime_ns)
        # A rename over the file changes its ctime too, but not its content.
        is_same &= now.st_ctime_ns == self.ctime_ns or not now.st_nlink
        return is_same or (may_grow and now.st_size > self.listed.size)


def receive(channel: Channel, top: Path, check: Callable[[Sequence[str]], None]) -> Tree:
    """Receive a whole round and then apply it. `check` sees its paths first, and may raise."""
    staging = files.private_folder(tempfiles.name_for(top / "partial" / "round"))
    try:
        arrived: dict[str, tuple[Entry, Path, int]] = {}
        receiver = FileReceiver(channel)
        while "removed" not in (header := receiver.next_message()):
            staged, row = staging / str(len(arrived)), header.get("entry")
            if "offset" in header:
                write_chunks(staged, receiver.chunks())
                row = receiver.trailer["entry"]
            if row:
                entry = records.from_row(Entry, row)
                arrived[tree.check_path(header["path"])] = entry, staged, header.get("offset", 0)
        check([*arrived, *header["removed"]])
        for path, (entry, staged, offset) in arrived.items():
            _put(tree.place_in(top, path), entry, staged, offset)
        for path in sorted(header["removed"], reverse=True):
            if (top / tree.check_path(path)).parent.resolve() == (top / path).parent:
                files.remove(top / path)
    finally:
        files.remove(staging)
    return {path: entry for path, (entry, _, _) in arrived.items()}


def _put(target: Path, entry: Entry, staged: Path, offset: int) -> None:
    is_folder = target.is_dir() and not target.is_symlink()
    if is_folder != (entry.kind == tree.FOLDER) or entry.kind == tree.LINK:
        files.remove(target)
    if entry.kind == tree.FOLDER:
        target.mkdir(exist_ok=True)
    elif entry.kind == tree.LINK:
        target.symlink_to(entry.content)
    else:
        if offset:
            with open(staged, "rb") as rest, open(target, "r+b") as file:
                file.seek(offset)
                shutil.copyfileobj(rest, file)
            staged = target
        staged.chmod(entry.mode & 0o777 | 0o600)
        os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns))
        staged.replace(target)
