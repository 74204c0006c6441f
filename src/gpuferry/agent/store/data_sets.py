"""Data sets on a host. Each is a read-only folder, its view, which all jobs share.

A small file is stored only there, and a large one is a hard link to its blob. A later version of
the data set links to the files that have not changed. Nothing here holds a whole listing in memory.

A view is named `TREE.FINGERPRINT-RANDOM`. The fingerprint sums up its paths and sizes, and each
file's time is sealed like a blob's, so a walk shows any purge or write without the listing.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, Iterator, Sequence
from zlib import crc32

from gpuferry.agent.store.blobs import SEAL_NS, BlobStore, is_sealed, seal_time_ns
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.plan import DATA_NAME
from gpuferry.core.model.tree import Entry
from gpuferry.core.rpc.delta import LARGE_BYTES
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.this_agent import host_name

_INCOMPLETE = ".incomplete-"
_CHECK_LASTS_S = 10  # so that a job which starts at once does not repeat its launch's check

# The checks begun while the client was still listing its files. Each event is set at a check's end.
_early_checks: dict[str, threading.Event] = {}


def shared_view(root: Root, digest: str, wait: Callable[[], None]) -> Path:
    """Return a tree's files for a job, putting them together from what is here if need be."""
    seen = views_of(root, digest)
    if view := next(filter(_was_just_checked, seen), None) or _intact_view(root, digest):
        return view / DATA_NAME
    # A view that was written to stays as it is, since a job may be reading it.
    with FileLock(root.locks / f"data-{digest}").holding(wait):
        if made_meanwhile := set(views_of(root, digest)) - set(seen):
            return made_meanwhile.pop() / DATA_NAME
        builder = ViewBuilder(root, digest, ())
        try:
            for path, _ in builder.place_what_is_here(lambda: None, from_any_blob=True):
                raise FerryError(
                    f"a file of the job's data on {host_name()} has been changed or purged: {path}",
                    "ferry run, which sends what is missing",
                )
            return builder.finish(lambda _: True) / DATA_NAME
        finally:
            builder.discard()


def check_early(root: Root, digest: str) -> None:
    """Check a data set that the client expects to use, so that `checked_view` need not wait."""
    done = _early_checks[digest] = threading.Event()
    try:
        _intact_view(root, digest)
    finally:
        done.set()


def checked_view(root: Root, digest: str) -> Path | None:
    """Return a view of the tree that is whole and unchanged now, if there is one."""
    if done := _early_checks.pop(digest, None):
        done.wait()
        if view := next(filter(_was_just_checked, views_of(root, digest)), None):
            return view
    return _intact_view(root, digest)


def has_view(root: Root, digest: str) -> bool:
    return bool(views_of(root, digest))


def latest_other_than(root: Root, digest: str) -> list[str]:
    """Return a list with the tree of the last-used view other than `digest`, if there is one."""
    others = (view for view in views_of(root, "") if view.stem != digest)
    return [view.stem for view in sorted(others, key=_checked_at)[-1:]]


def check_and_stamp(view: Path) -> bool:
    """Say whether a view is intact. Set its folder's mtime to now if so, and back if not."""
    try:
        fingerprint = _fingerprint_of_folder(view)
    except OSError:
        fingerprint = None
    is_whole = fingerprint is not None and view.suffix.startswith(f".{fingerprint:x}-")
    with suppress(OSError):
        os.utime(view, None if is_whole else (time.time() - 3600,) * 2)
    return is_whole


def _intact_view(root: Root, digest: str) -> Path | None:
    return next(
        filter(check_and_stamp, sorted(views_of(root, digest), key=_checked_at)[::-1]), None
    )


def _was_just_checked(view: Path) -> bool:
    return abs(time.time() - _checked_at(view)) < _CHECK_LASTS_S


def _checked_at(view: Path) -> float:
    with suppress(FileNotFoundError):
        return view.stat().st_mtime
    return 0


def _folders(root: Root, digest: str) -> list[Path]:
    return [root.data / name for name in files.names_in(root.data) if name.startswith(digest)]


def views_of(root: Root, digest: str) -> list[Path]:
    return [folder for folder in _folders(root, digest) if _INCOMPLETE not in folder.name]


def _fingerprint_of_tree(entries: Iterable[tuple[str, Entry]]) -> int:
    return sum(crc32(os.fsencode(path)) + entry.size for path, entry in entries)


def _fingerprint_of_folder(view: Path) -> int | None:
    """Return what `_fingerprint_of_tree` would, or None if a file has been written to."""
    total, pending = 0, [(str(view), 0)]
    while pending:
        folder, crc_so_far = pending.pop()
        with files.opened_folder(folder) as descriptor, os.scandir(descriptor) as items:
            for item in items:
                total += (crc := crc32(item.name.encode("utf-8", "surrogateescape"), crc_so_far))
                if item.is_dir(follow_symlinks=False):
                    pending.append((f"{folder}/{item.name}", crc32(b"/", crc)))
                elif (info := item.stat()).st_mtime_ns % SEAL_NS:
                    return None
                else:
                    total += info.st_size
    return total


class ViewBuilder:
    """Puts a view together in a folder that no job sees, from earlier views, blobs and packs."""

    def __init__(self, root: Root, digest: str, earlier_trees: Sequence[str]) -> None:
        self.digest = digest
        self._root = root
        self._store = BlobStore(root)
        self._earlier_trees = earlier_trees
        self._known_views = set(views_of(root, digest))  # none of these is intact
        self._folder = tempfiles.name_for(files.private_folder(root.data) / digest)
        self._is_resumed = False
        self._seal_ns = seal_time_ns()

    def is_made(self) -> bool:
        """Say whether a new view has been finished, by this builder or another."""
        return bool(set(views_of(self._root, self.digest)) - self._known_views)

    def bytes_to_come(self) -> int:
        """Estimate the size of the small files that are not on this host."""
        trees = [t for t in (self.digest, *self._earlier_trees) if has_view(self._root, t)]
        cursors = [tree.Cursor(self._store.entries_if_intact(other)) for other in trees]
        total = sum(
            entry.size
            for path, entry in self._store.entries(self.digest)
            if entry.size < LARGE_BYTES and not any(c.find(path) == entry for c in cursors)
        )
        return max(total - max(map(_small_bytes_in, self._incomplete(self.digest)), default=0), 0)

    def resume(self) -> int:
        """Take over an unfinished view, if there is one, and return the bytes already in it."""
        self._folder = self._root.data / f"{self.digest}{_INCOMPLETE}{os.urandom(4).hex()}"
        for folder in self._incomplete(self.digest):
            with suppress(FileNotFoundError):
                folder.rename(self._folder)  # this also stops any writer that is still alive
                self._is_resumed = True
                return _small_bytes_in(self._folder)
        return 0

    def place_what_is_here(
        self, beat: Callable[[], None], *, from_any_blob: bool = False
    ) -> Iterator[tuple[str, Entry]]:
        """Make the folders, link the files that this host has, and yield the other files."""
        self._folder.mkdir(0o700, exist_ok=True)
        donors = [
            (tree.Cursor(self._store.entries_if_intact(other)), folders)
            for other in (self.digest, *self._earlier_trees)
            if (folders := [f for f in _folders(self._root, other) if f != self._folder])
        ]
        for path, entry in self._store.entries(self.digest):
            target = f"{self._folder}/{path}"
            beat()
            if entry.kind == tree.FOLDER:
                self._make_folder(target)
                continue
            sources = (
                f"{folder}/{path}"
                for cursor, folders in donors
                if cursor.find(path) == entry
                for folder in folders
            )
            may_be_blob = from_any_blob or entry.size >= LARGE_BYTES
            if not (
                (self._is_resumed and _keep_if_whole(target, entry))
                or (may_be_blob and self._link_blob(entry, target))
                or any(_link_if_whole(source, entry, target) for source in sources)
            ):
                yield path, entry

    def write(self, path: str, entry: Entry, content: memoryview) -> None:
        target = f"{self._folder}/{path}"
        try:
            files.write_small(target, content, _mode_of(entry), self._seal_ns)
        except FileExistsError:  # the previous writer was just making this file
            os.unlink(target)
            files.write_small(target, content, _mode_of(entry), self._seal_ns)

    def finish(self, is_being_sent: Callable[[str], bool]) -> Path:
        """Turn the folder into a view, and remove the unfinished versions that it replaces."""

        def closing_folders() -> Iterator[tuple[str, Entry]]:
            for path, entry in self._store.entries(self.digest):
                if entry.kind == tree.FOLDER:
                    os.chmod(f"{self._folder}/{path}", 0o555)
                yield path, entry

        name = f"{self.digest}.{_fingerprint_of_tree(closing_folders()):x}-{os.urandom(4).hex()}"
        os.utime(self._folder)
        self._folder.rename(self._root.data / name)
        for other in self._earlier_trees:
            for folder in self._incomplete(other):
                if not is_being_sent(other):
                    files.remove(folder)
        return self._root.data / name

    def discard(self) -> None:
        files.remove(self._folder)

    def _incomplete(self, digest: str) -> list[Path]:
        return _folders(self._root, f"{digest}{_INCOMPLETE}")

    def _make_folder(self, target: str) -> None:
        try:
            os.mkdir(target, 0o700)
        except FileExistsError:
            os.chmod(target, 0o700)

    def _link_blob(self, entry: Entry, target: str) -> bool:
        if not self._store.has(entry.content, entry.size):
            return False
        blob = self._store.path(entry.content)
        if entry.mode & 0o100:
            files.copy_file(blob, target, entry.size, _mode_of(entry), self._seal_ns)
        elif not _hard_link(blob, target):
            os.symlink(blob, target)
        return True


def _mode_of(entry: Entry) -> int:
    return 0o555 if entry.mode & 0o100 else 0o444


def _hard_link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError as error:  # BeeGFS has no hard links between folders
        if error.errno in DISK_FULL or isinstance(error, FileNotFoundError):
            raise
        return False
    return True


def _keep_if_whole(target: str, entry: Entry) -> bool:
    with suppress(FileNotFoundError):
        if is_sealed(os.stat(target), entry.size):
            return True
        os.unlink(target)
    return False


def _link_if_whole(source: str, entry: Entry, target: str) -> bool:
    """Link or copy a file from another view, if it is sealed or its hash is still right."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if is_sealed(os.stat(source), entry.size):
            if _hard_link(source, target):
                return True
        elif files.hash_of(source).hexdigest() != entry.content:
            return False
        files.copy_file(source, target, entry.size, _mode_of(entry), seal_time_ns())
        return True
    return False


def _small_bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        with suppress(FileNotFoundError):
            sizes = (os.stat(f"{parent}/{name}").st_size for name in names)
            total += sum(size for size in sizes if size < LARGE_BYTES)
    return total
