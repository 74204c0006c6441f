"""Keeps the project and its data as they were when a remote call was made.

A call may wait while its files are edited, so a snapshot keeps a copy of whatever content is new.
"""

import hashlib
import os
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree, has_same_content
from gpuferry.core.rpc.supply import Source, WantedFile
from gpuferry.core.system import files
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.core.system.quantities import format_size
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan import homes, repository
from gpuferry.plan.repository import Repository
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services import syncing
from gpuferry.runtime.services.syncing import CODE, Changes, project_path

MOST_COPIED_BYTES = 500 * 10**6  # for one snapshot, smallest files first

_MOST_IN_MEMORY_BYTES = 10**6
_TRIES = 3
CLOCK_TICK_NS = 2 * 10**9  # a second edit within this time may leave a file's times unchanged

_Version = tuple[int, int, int, int] | None  # None for a file that is absent


class SnapshotLost(FerryError):
    """A file that was too large to copy has changed, so a call cannot see it as it was."""


class Snapshot(NamedTuple):
    digests: dict[str, str]  # of the trees, by data path or CODE
    trees: dict[str, Tree]  # likewise
    copied: dict[str, Source]  # by hash, the trees and the files that cannot change any more
    uncopied: dict[str, Source]
    unsent: list[str]  # the few small blobs that no host is likely to have
    repository: Repository | None = None

    def source(self, digest: str) -> Source | None:
        return self.copied.get(digest) or self.uncopied.get(digest)

    def read(self, digest: str) -> Iterator[bytes]:
        """Yield a file's content, and raise at the end if it is not what it was."""
        if digest in self.copied:
            yield from self.copied[digest](0)
            return
        try:
            yield from _verified(self.uncopied[digest], digest)
        except ContentChanged:
            raise self.loss_of(digest) from None

    def loss_of(self, digest: str) -> SnapshotLost:
        name = next(
            syncing.project_path(top, path)
            for top, entries in self.trees.items()
            for path, entry in entries.items()
            if entry.content == digest
        )
        return SnapshotLost(
            f"{name} changed after the call was made, and before it was sent",
            "wait for a call's result before you change it; "
            f"ferry copies only {format_size(MOST_COPIED_BYTES)} for a call that waits",
        )


class Snapshots:
    """Takes one snapshot after another. Each shares with the last whatever has not changed."""

    def __init__(self, spec: Spec, reporter: Reporter) -> None:
        self._spec = spec
        self._reporter = reporter
        self._last = Snapshot({}, {}, {}, {}, [])
        self._stamps: dict[str, Stamp | None] = {}  # of its trees, by data path or CODE

    def take(self) -> Snapshot:
        # An editor's temporary file may go, or a file may change, between listing and reading.
        for _ in range(_TRIES - 1):
            with suppress(FerryError):
                return self._take_once()
        return self._take_once()

    def _take_once(self) -> Snapshot:
        spec, last, packer = self._spec, self._last, Packer(self._reporter)
        stamping = _Stamping(spec.project)
        stale = [
            top
            for top in (CODE, *spec.options.data)
            if not ((stamp := self._stamps.get(top)) and stamp.is_current())
        ]
        self._stamps.update(dict.fromkeys(stale))
        packed = {
            top: packer.add_code(spec) if top == CODE else packer.add_data(spec, top)
            for top in stale
        }
        if not packed.items() <= last.digests.items():
            self._last = _with_trees(last, packed, packer)
        for top in stale:
            entries = self._last.trees[top]
            self._stamps[top] = (
                stamping.of_code(entries, packer) if top == CODE else stamping.of_data(top, entries)
            )
        return self._last


def _with_trees(last: Snapshot, packed: dict[str, str], packer: Packer) -> Snapshot:
    """Return a snapshot like `last`, with the trees that have been packed since."""
    digests, trees = {**last.digests, **packed}, dict(last.trees)
    copied = {
        digest: last.copied.get(digest) or packer.source(digest) for digest in digests.values()
    }
    for top, digest in packed.items():
        if digest != last.digests.get(top):
            copied[digest] = from_bytes(encoded := b"".join(copied[digest](0)))
            trees[top] = tree.decode(encoded)
    uncopied, new_sizes = {}, {}
    for top, entries in trees.items():
        for entry in (entry for entry in entries.values() if entry.kind == tree.FILE):
            if (digest := entry.content) in last.copied:
                copied[digest] = last.copied[digest]
                continue
            uncopied[digest] = packer.source(digest) if top in packed else last.uncopied[digest]
            if digest not in last.uncopied:
                new_sizes[digest] = entry.size
    spool = _Spool()
    for digest, size in sorted(new_sizes.items(), key=lambda item: item[1]):
        if spool.size + size > MOST_COPIED_BYTES:
            break
        try:
            copied[digest] = spool.add(_verified(uncopied[digest], digest), size)
        except ContentChanged:
            message = f"{packer.distrust(digest)} keeps changing as it is read"
            raise FerryError(message, "name it in .ferryignore") from None
        except OSError:  # there is no room here, so the rest is sent from where it is
            break
        del uncopied[digest]
    unsent = packer.likely_missing()
    repository = packer.repository if CODE in packed else last.repository
    return Snapshot(digests, trees, copied, uncopied, unsent, repository)


class SnapshotPacker(Packer):
    """Gives a new job the files of a snapshot, in place of those that the project has by now."""

    def __init__(self, snapshot: Snapshot, more: Mapping[str, Source], reporter: Reporter) -> None:
        super().__init__(reporter)
        self._snapshot = snapshot
        self._more = more
        self.repository = snapshot.repository

    def add_code(self, spec: Spec) -> str:
        return self._snapshot.digests[CODE]

    def add_data(self, spec: Spec, path: str) -> str:
        return self._snapshot.digests[path]

    def likely_missing(self) -> list[str]:
        return self._snapshot.unsent

    def read_files(self, tree_digest: str, wanted: Sequence[WantedFile]) -> Iterator[bytes]:
        return chain.from_iterable(self.source(file.digest)(0) for file in wanted)

    def source(self, digest: str) -> Source:
        return self._snapshot.source(digest) or self._more.get(digest) or super().source(digest)

    def distrust(self, digest: str) -> str:
        if digest in self._snapshot.uncopied:
            raise self._snapshot.loss_of(digest)
        return super().distrust(digest)


def changes_between(before: Snapshot, after: Snapshot, inherited: Tree) -> Changes:
    """Return the changes that turn a worker's copy of `before`, plus `inherited`, into `after`."""
    changes: Changes = {}
    for top, new in after.trees.items():
        if before.digests[top] == after.digests[top]:
            continue
        old, laid_over = before.trees[top], inherited if top == CODE else {}
        rows = [
            (path, _row(laid_over.get(path) or old.get(path)), _row(new.get(path)))
            for path in sorted({path for path, _ in old.items() ^ new.items()})
            # An earlier worker's output that was fetched into the project is not the user's edit.
            if not (path in laid_over and has_same_content(laid_over[path], new.get(path)))
            # The files of `.git` all get a new time with any edit.
            and not (tree.is_in_git_folder(path) and has_same_content(old.get(path), new.get(path)))
        ]
        if rows:
            changes[top] = rows
    return changes


def from_bytes(content: bytes) -> Source:
    return lambda offset: [content[offset:]]


class _Spool:
    """Holds copies of files in memory, then in an unnamed file that lasts while any is in use."""

    def __init__(self) -> None:
        self.size = 0
        self._descriptor: int | None = None

    def add(self, chunks: Iterator[bytes], size: int) -> Source:
        self.size += size
        if self.size <= _MOST_IN_MEMORY_BYTES:
            return from_bytes(b"".join(chunks))
        if self._descriptor is None:
            with tempfile.TemporaryFile(dir=files.private_folder(homes.cache_folder())) as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        start = os.lseek(self._descriptor, 0, os.SEEK_END)
        for chunk in chunks:
            files.write_all(self._descriptor, chunk)
        return lambda offset: self._read(start + offset, start + size)

    def _read(self, start: int, stop: int) -> Iterator[bytes]:
        assert self._descriptor is not None
        for place in range(start, stop, files.CHUNK_BYTES):
            yield os.pread(self._descriptor, min(files.CHUNK_BYTES, stop - place), place)


def _verified(source: Source, digest: str) -> Iterator[bytes]:
    hasher = hashlib.sha256()
    for chunk in source(0):
        hasher.update(chunk)
        yield chunk
    if hasher.hexdigest() != digest:
        raise ContentChanged(digest)


def _row(entry: Entry | None) -> syncing.Entry | None:
    if entry is None:
        return None
    return syncing.Entry(entry.kind, entry.mode, entry.size, entry.mtime_ns, entry.content)


class Stamp(NamedTuple):
    """Tells that a packed tree is still current, at a fraction of the cost of packing it again.

    It holds what the Packer's answer depends on: the versions of all that is in the folders which
    it listed, whether sent or not, the ignore files above them, and what git says.
    """

    versions: dict[str, _Version]
    git_state: Repository | None

    def is_current(self) -> bool:
        if any(_version_of(path) != version for path, version in self.versions.items()):
            return False
        return self.git_state is None or repository.read(self.git_state.top) == self.git_state


class _Stamping:
    """Makes stamps. Created just before packing, it gives none if a file has changed about then."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._settled_ns = time.time_ns() - CLOCK_TICK_NS
        self._rules = f"{project}/.ferryignore"
        self._had_rules = os.path.exists(self._rules)

    def of_code(self, entries: Tree, packer: Packer) -> Stamp | None:
        git_folders = sum(path.rpartition("/")[2] == ".git" for path in entries)
        # The Packer reports only the project's own repository, so no other can be checked.
        if git_folders != (1 if packer.repository else 0):
            return None
        folders = [
            f"{self._project}/{path}"
            for path in _folders_of(entries)
            if not (tree.is_in_git_folder(path) or tree.is_under(path, [tree.PARENT]))
            and f"{path}/" not in packer.left_out
        ]
        names = (".ferryignore", ".gitignore", ".git")
        above = [f"{folder}/{name}" for folder in self._project.parents for name in names]
        top = str(self._project)
        return self._stamp([top, *above], [top, *folders], packer.repository)

    def of_data(self, path: str, entries: Tree) -> Stamp | None:
        if self._had_rules and not os.path.exists(self._rules):
            return None
        source = str(self._project / path)
        folders = [project_path(source, folder) for folder in _folders_of(entries)]
        return self._stamp([source, self._rules], folders, None) if os.path.exists(source) else None

    def _stamp(
        self, paths: Iterable[str], folders: Iterable[str], git_state: Repository | None
    ) -> Stamp | None:
        inside = (f"{folder}/{name}" for folder in folders for name in os.listdir(folder))
        versions = {}
        try:
            for path in chain(paths, inside):
                version = versions[path] = _version_of(path)
                if version and version[-1] >= self._settled_ns:
                    return None
        except OSError:  # a folder has just gone
            return None
        return Stamp(versions, git_state)


def _folders_of(entries: Tree) -> list[str]:
    return [path for path, entry in entries.items() if entry.kind == tree.FOLDER]


def _version_of(path: str) -> _Version:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
