"""A folder described by its content: the unit in which code, data and outputs travel."""

from __future__ import annotations

import json
import os
import re
import stat
from pathlib import Path
from typing import (
    Collection,
    Dict,
    Generic,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
    Tuple,
    TypeVar,
)

from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, NewerFormat

FILE, FOLDER, LINK = "file", "folder", "link"
UNREADABLE = "unreadable"  # a folder in a working copy that cannot be listed
# This stands for `..` in a path, so that files beside a project fit into a tree.
PARENT = "ferry-parent"

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PART_ENTRIES = 2048
_MODES = list(range(0o1000))  # entries share these int objects, to save memory
_OPENING, _CLOSING = b'{"entries": {', b'}, "version": %d}' % records.VERSION
_BETWEEN_ENTRIES = re.compile(rb'(?<=[0-9a-f"]"\]), (?=")')  # cannot match inside a JSON string

_Value = TypeVar("_Value")


class Entry(NamedTuple):
    kind: str
    mode: int = 0o755
    size: int = 0
    mtime_ns: int = 0
    content: str = ""  # a file's SHA-256, a link's target

    @classmethod
    def from_stat(cls, info: os.stat_result, path: str) -> Entry | None:
        """Describe `path`, except for a file's hash. Return None for a socket, pipe or device."""
        if stat.S_ISREG(info.st_mode):
            return cls(FILE, _MODES[info.st_mode & 0o777], info.st_size, info.st_mtime_ns)
        if stat.S_ISDIR(info.st_mode):
            return cls(FOLDER, info.st_mode & 0o777)
        if stat.S_ISLNK(info.st_mode):
            return cls(LINK, content=os.readlink(path))
        return None

    def is_like(self, other: Entry) -> bool:
        """Say whether two entries are equal apart from their modes."""
        return self._replace(mode=0) == other._replace(mode=0)


Tree = Dict[str, Entry]  # by relative POSIX path
Entries = Iterable[Tuple[str, Entry]]  # a tree as a stream, in the order of its paths


def encode(tree: Tree) -> bytes:
    return b"".join(encode_in_parts([tree]))


def in_parts(tree: Tree) -> Iterator[Tree]:
    paths = sorted(tree)
    for start in range(0, len(paths), _PART_ENTRIES):
        yield {path: tree[path] for path in paths[start : start + _PART_ENTRIES]}


def encode_in_parts(parts: Iterable[Mapping[str, Sequence[object]]]) -> Iterator[bytes]:
    """Encode a tree that comes in pieces, each with paths that sort after the last one's."""
    yield _OPENING
    for number, part in enumerate(filter(None, parts)):
        yield (b", " if number else b"") + json.dumps(part, sort_keys=True)[1:-1].encode()
    yield _CLOSING


def decode_in_parts(chunks: Iterable[bytes]) -> Iterator[tuple[str, Entry]]:
    """Yield the entries in the order of their paths, holding only about a chunk's at a time."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        if gap := _BETWEEN_ENTRIES.search(rest, max(len(rest) - 4096, 0)):
            yield from decode(rest[: gap.start()] + _CLOSING).items()
            rest = _OPENING + rest[gap.end() :]
    yield from decode(rest).items()


class Cursor(Generic[_Value]):
    """Looks paths up in a sorted stream. Callers must ask for the paths in sorted order."""

    def __init__(self, rows: Iterable[tuple[str, _Value]]) -> None:
        self._rows = iter(rows)
        self._row = next(self._rows, None)

    def find(self, path: str) -> _Value | None:
        while self._row and self._row[0] < path:
            self._row = next(self._rows, None)
        return self._row[1] if self._row and self._row[0] == path else None


def side_by_side(one: Entries, other: Entries) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    """Yield each path of either stream in order, with its entry in each."""
    rest = iter(one)
    row = next(rest, None)
    for path, entry in other:
        while row and row[0] < path:
            yield row[0], row[1], None
            row = next(rest, None)
        if row and row[0] == path:
            yield path, row[1], entry
            row = next(rest, None)
        else:
            yield path, None, entry
    while row:
        yield row[0], row[1], None
        row = next(rest, None)


def decode(content: bytes) -> Tree:
    record = json.loads(content)
    if record["version"] != records.VERSION:
        raise NewerFormat("a list of files")
    return from_json(record["entries"])


def from_json(entries: records.Json) -> Tree:
    """Decode entries in bulk, since every launch waits for it. Later releases may add columns."""
    if entries and _is_unsafe("/".join(entries)):
        check_path(next(filter(_is_unsafe, entries)))
    width = len(Entry._fields)
    return {
        path: tuple.__new__(Entry, row) if len(row) == width else records.from_row(Entry, row)
        for path, row in entries.items()
    }


def overlay(base: Tree, top: Tree) -> Tree:
    """Lay `top` over `base`. A file or link replaces a folder with all its content."""
    replaced = [path for path, entry in top.items() if entry.kind != FOLDER and path in base]
    folders = [path for path in replaced if base[path].kind == FOLDER]
    return {**without(base, folders), **top}


def without(tree: Tree, tops: Collection[str]) -> Tree:
    if not tops:
        return tree
    return {path: entry for path, entry in tree.items() if not is_under(path, tops)}


def is_under(path: str, tops: Iterable[str]) -> bool:
    """Say whether `path` is one of `tops`, or inside one."""
    return any(path == top or path.startswith(f"{top}/") for top in tops)


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def is_in_git_folder(path: str) -> bool:
    return "/.git/" in f"/{path.lower()}/"


def has_same_content(one: Entry | None, other: Entry | None) -> bool:
    if one is None or other is None:
        return one is other
    return (one.kind, one.content) == (other.kind, other.content)


def edited_since(originals: Tree, code: Tree, outputs: Tree) -> set[str]:
    """Return the output paths that were edited in `code` after a job was sent `originals`."""
    return {
        path
        for path, output in outputs.items()
        if not has_same_content(code.get(path), originals.get(path))
        and not has_same_content(code.get(path), output)
        and (path in code or originals[path].kind != FOLDER)
    }


def total_size(tree: Tree) -> int:
    return sum(entry.size for entry in tree.values())


def check_path(path: str) -> str:
    """Refuse a path from the other side that could name something outside its folder."""
    if _is_unsafe(path):
        raise FerryError(f"refused the unsafe path {path!r}")
    return path


def _is_unsafe(path: str) -> bool:
    padded = f"/{path}/"
    return "//" in padded or "/../" in padded or "/./" in padded or "\0" in path


def check_digest(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise FerryError(f"refused the malformed hash {digest!r}")
    return digest


def place_in(folder: Path, path: str) -> Path:
    """Return `folder / path` with its parents created, refusing to pass through a link."""
    *parents, name = check_path(path).split("/")
    for parent in parents:
        folder = folder / parent
        if folder.is_symlink():
            raise FerryError(f"refused to write {path} through the link {folder}")
        folder.mkdir(exist_ok=True)
    return folder / name
