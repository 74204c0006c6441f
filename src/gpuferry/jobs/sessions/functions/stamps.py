"""Tells that a packed tree is still current, at a fraction of the cost of packing it again.

A stamp holds what the Packer's answer depends on: the versions of all that is in the folders
which it listed, whether sent or not, the ignore files above them, and what git says.
"""

import os
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan import repository
from gpuferry.plan.repository import Repository
from gpuferry.runtime.services.syncing import project_path

CLOCK_TICK_NS = 2 * 10**9  # within which a file can change again without its time showing it

_Version = tuple[int, int, int, int] | None  # None for a file that is absent


class Stamp(NamedTuple):
    versions: dict[str, _Version]
    git_state: Repository | None

    def is_current(self) -> bool:
        if any(_version_of(path) != version for path, version in self.versions.items()):
            return False
        return self.git_state is None or repository.read(self.git_state.top) == self.git_state


class Stamping:
    """Makes stamps. It is created just before packing, and refuses files changed since."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._settled_ns = time.time_ns() - CLOCK_TICK_NS
        self._rules = f"{project}/.ferryignore"
        self._had_rules = os.path.exists(self._rules)

    def of_code(self, entries: Tree, packer: Packer) -> Stamp | None:
        git_folders = sum(path.rpartition("/")[2] == ".git" for path in entries)
        if git_folders != (1 if packer.repository else 0):  # the Packer tells only of its own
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
