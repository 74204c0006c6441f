"""Writing a tree out as files. Each entry goes in a folder made here, so never through a link."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError

MakeFile = Callable[[Entry, str], None]


def copying_from(store: BlobStore) -> MakeFile:
    def copy(entry: Entry, target: str) -> None:
        files.copy_file(store.path(entry.content), target, entry.size, entry.mode, entry.mtime_ns)

    return copy


def copying_between(locate_source: Callable[[str], Path], top: Path) -> MakeFile:
    def copy(entry: Entry, target: str) -> None:
        source = locate_source(os.path.relpath(target, top))
        files.copy_file(source, target, entry.size, entry.mode, entry.mtime_ns)

    return copy


def lay_out(content: Tree, top: Path, make_file: MakeFile, present: Tree) -> None:
    """Turn `top`, in which `present` was laid out, into `content`. Folders stay writable."""
    top.mkdir(0o700, exist_ok=True)
    kept = {path for path, entry in present.items() if _is_same(entry, content.get(path))}
    for path in sorted(present.keys() - kept, reverse=True):
        files.remove(top / path)
    folders = {""}
    for path, entry in sorted(content.items()):
        if path.rpartition("/")[0] not in folders:
            raise FerryError(f"refused {path!r}, which is not inside a folder of the project")
        if entry.kind == tree.FOLDER:
            folders.add(path)
        if path in kept:
            continue
        if entry.kind == tree.FOLDER:
            os.mkdir(f"{top}/{path}", 0o700)
        elif entry.kind == tree.LINK:
            os.symlink(entry.content, f"{top}/{path}")
        else:
            make_file(entry, f"{top}/{path}")


def set_folder_modes(content: Tree, top: Path, mode: int | None = None) -> None:
    """To `mode`, or else to each folder's own."""
    for path, entry in content.items():
        if entry.kind == tree.FOLDER:
            os.chmod(f"{top}/{path}", mode or entry.mode | 0o500)


def _is_same(one: Entry, other: Entry | None) -> bool:
    return one == other or (other is not None and one.kind == other.kind == tree.FOLDER)
