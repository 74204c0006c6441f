"""Brings a function worker's working copy and data up to date with the user's, between calls.

Received files are recorded as borrowed, so that they do not count as outputs. A file that the
worker wrote at the same path is renamed, and stays an output.
"""

from __future__ import annotations

import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import stat
from collections import Counter
from contextlib import contextmanager, suppress
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

CODE = ""  # stands for the working copy where a data path is expected

_FILE, _FOLDER, _LINK = "file", "folder", "link"
_DATA_NAME = "data"  # the one entry at the top of a data tree
_PARENT = "ferry-parent"  # stands for a leading `..`, as in the path to an outer `.git`
_REWRITTEN_BY_READERS = re.compile(r"(^|/)\.git/index$|-shm$")  # by `git status` and by SQLite


class Entry(NamedTuple):
    """A row of one of the agent's trees."""

    kind: str
    mode: int = 0o755
    size: int = 0
    mtime_ns: int = 0
    content: str = ""  # a file's SHA-256, a link's target


Change = Tuple[str, Optional[Entry], Optional[Entry]]  # a path, what it was and what it is
Changes = Dict[str, List[Change]]  # by data path or CODE, in the order of their paths


def decode(message: bytes) -> Changes:
    """Read changes from JSON. Pickle would fail: the client has another name for this module."""
    return {
        top: [(path, old and Entry(*old), new and Entry(*new)) for path, old, new in rows]
        for top, rows in json.loads(message).items()
    }


def project_path(top: str, path: str) -> str:
    """Return the project's name for a path in the tree of `top`."""
    return path if top == CODE else top + path[len(_DATA_NAME) :]


class WorkingCopy:
    """The worker's copy of the project and of its data, which the client's changes update."""

    def __init__(self) -> None:
        self._task = os.path.realpath(os.path.join(os.environ["FERRY_ATTEMPT_FOLDER"], "..", ".."))
        self._tops = {CODE: os.path.realpath(os.environ["FERRY_PROJECT_FOLDER"])}
        self._views = os.path.join(self._task, ".views")
        self._incoming = os.path.join(self._task, ".incoming")
        self._borrowed: dict[str, Entry] = {}
        self._set_aside: list[tuple[str, str]] = []
        self.folders = [self._tops[CODE], self._views]

    def unshare_data(self, paths: Sequence[str]) -> None:
        """Give each data path a private view, since other jobs read the shared folder.

        Do this before any call, which might resolve the link and keep the result.
        """
        for number, path in enumerate(paths):
            mount, view = os.path.join(self._tops[CODE], path), f"{self._views}/{number}"
            shared = os.path.dirname(os.readlink(mount))
            shutil.copytree(shared, view, symlinks=True, copy_function=_link)
            with _writable(os.path.dirname(mount)):
                os.unlink(mount)
                os.symlink(os.path.join(view, _DATA_NAME), mount)
            self._tops[path] = view

    def edited_paths(self, changes: Changes) -> list[str]:
        """Return the absolute paths of the files and links whose content is to change."""
        return [
            os.path.join(*self._split(top, path))
            for top, rows in changes.items()
            for path, before, after in rows
            if (before and before.content) != (after and after.content)
            and any(entry and entry.kind != _FOLDER for entry in (before, after))
        ]

    def name_of(self, absolute: str) -> str:
        tops = (top for top, folder in self._tops.items() if absolute.startswith(f"{folder}/"))
        top = next(tops, CODE)
        return project_path(top, os.path.relpath(absolute, self._tops[top]))

    def clear_incoming(self) -> None:
        shutil.rmtree(self._incoming, ignore_errors=True)

    def receive(self, digest: str, chunk: bytes) -> None:
        os.makedirs(self._incoming, exist_ok=True)
        with open(os.path.join(self._incoming, digest), "ab") as file:
            file.write(chunk)

    def apply(self, changes: Changes) -> list[tuple[str, str]]:
        """Make the changes. Return the old and new names of the worker's files that had to move."""
        self._set_aside = []
        uses = Counter(a.content for rows in changes.values() for _, _, a in rows if a)
        for number, (top, rows) in enumerate(changes.items()):
            staged = {
                path: self._stage(after, f"{number}-{place}", uses, is_data=top != CODE)
                for place, (path, _, after) in enumerate(rows)
                if after and after.kind == _FILE
            }
            kept = {row[0] for row in reversed(rows) if not self._make_way(top, *row)}
            rows = [row for row in rows if row[0] not in kept]
            # Record before placing, or a killed worker would return these files as outputs.
            if top == CODE:
                self._record_borrowed(rows, staged)
            for path, _, after in rows:
                if after:
                    self._place(top, path, after, staged.get(path))
        self.clear_incoming()
        return self._set_aside

    def _split(self, top: str, path: str) -> tuple[str, str]:
        """Return the folder that a path of a tree starts from, and the rest of the path."""
        folder = self._tops[top]
        while path.partition("/")[0] == _PARENT:
            folder, path = os.path.dirname(folder), path.partition("/")[2]
        return folder, path

    def _stage(self, entry: Entry, name: str, uses: Counter[str], *, is_data: bool) -> str:
        self.receive(entry.content, b"")  # nothing is sent for an empty file
        received, staged = (os.path.join(self._incoming, each) for each in (entry.content, name))
        uses[entry.content] -= 1
        (shutil.copyfile if uses[entry.content] else os.rename)(received, staged)
        if is_data:
            os.chmod(staged, 0o555 if entry.mode & stat.S_IXUSR else 0o444)
        else:
            # Set the mtime in the past, so that even a write within this clock tick changes it.
            mtime_ns = min(entry.mtime_ns, os.stat(staged).st_mtime_ns - 1)
            os.utime(staged, ns=(mtime_ns, mtime_ns))
            os.chmod(staged, entry.mode)
        return staged

    def _make_way(self, top: str, path: str, before: Entry | None, after: Entry | None) -> bool:
        """Clear the path for the new entry. Return False if the existing entry should stay."""
        target = os.path.normpath(os.path.join(*self._split(top, path)))
        folder = os.path.dirname(target)
        if not os.path.lexists(target) or os.path.realpath(folder) != folder:
            return True
        with _writable(folder):
            if _is_folder(target):
                if after and after.kind == _FOLDER:
                    return False
                shutil.rmtree(os.path.join(target, "__pycache__"), ignore_errors=True)
                if not os.listdir(target):
                    os.rmdir(target)
                elif after:
                    self._move_aside(target)
            elif top != CODE or _holds(target, before) or _REWRITTEN_BY_READERS.search(path):
                # A new file replaces the old one atomically.
                if not (after and after.kind == _FILE):
                    os.unlink(target)
            elif _holds(target, after):
                return False
            else:
                self._move_aside(target)
        _forget_bytecode(target)
        return True

    def _place(self, top: str, path: str, entry: Entry, staged: str | None) -> None:
        folder, inside = self._split(top, path)
        *parents, name = inside.split("/")
        for parent in parents:  # the worker may have removed or replaced a parent folder
            folder = os.path.join(folder, parent)
            if not _is_folder(folder):
                if os.path.lexists(folder):
                    self._move_aside(folder)
                os.mkdir(folder)
        target = os.path.join(folder, name)
        with _writable(folder):
            if staged:
                os.replace(staged, target)
            elif entry.kind == _LINK:
                os.symlink(entry.content, target)
            else:
                os.mkdir(target)
                os.chmod(target, entry.mode | 0o500 if top == CODE else 0o555)

    def _move_aside(self, target: str) -> None:
        stem, suffix = os.path.splitext(target)
        names = (f"{stem}.remote-{number}{suffix}" for number in itertools.count(1))
        free = next(name for name in names if not os.path.lexists(name))
        os.rename(target, free)
        self._set_aside.append((self.name_of(target), self.name_of(free)))

    def _record_borrowed(self, rows: Sequence[Change], staged: dict[str, str]) -> None:
        """Write the record that the agent's `Task.borrowed` reads, with entries like a scan's."""
        for path, _, after in rows:
            if after is None:
                self._borrowed.pop(path, None)
            elif after.kind == _FILE:
                mtime_ns = os.stat(staged[path]).st_mtime_ns  # as this filesystem rounds it
                self._borrowed[path] = after._replace(mtime_ns=mtime_ns, content="")
            else:
                self._borrowed[path] = after
        temporary = os.path.join(self._task, ".borrowed.json")
        with open(temporary, "w") as file:
            json.dump({"version": 1, "files": self._borrowed}, file)
        os.replace(temporary, os.path.join(self._task, "borrowed.json"))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _holds(path: str, entry: Entry | None) -> bool:
    """Say whether the file or link at `path` has the entry's content."""
    info = os.lstat(path)
    if entry and entry.kind == _LINK:
        return stat.S_ISLNK(info.st_mode) and os.readlink(path) == entry.content
    if not (entry and stat.S_ISREG(info.st_mode) and info.st_size == entry.size):
        return False
    hasher = hashlib.sha256()
    with suppress(PermissionError), open(path, "rb") as file:
        for chunk in iter(lambda: file.read(2**20), b""):
            hasher.update(chunk)
    return hasher.hexdigest() == entry.content


def _forget_bytecode(source: str) -> None:
    """Remove a module's bytecode, which Python reuses if size and mtime in seconds are the same."""
    folder, name = os.path.split(source)
    if name.endswith(".py"):
        for cached in glob.glob(glob.escape(f"{folder}/__pycache__/{name[:-3]}.") + "*.pyc"):
            with suppress(OSError):
                os.unlink(cached)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # BeeGFS has no hard links between folders
        os.symlink(source, target)


@contextmanager
def _writable(folder: str) -> Iterator[None]:
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if mode & stat.S_IWUSR:
        yield
        return
    os.chmod(folder, mode | stat.S_IWUSR)
    try:
        yield
    finally:
        os.chmod(folder, mode)
