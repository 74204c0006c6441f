"""Asks git about the repository that a project is in."""

import os
import subprocess
import unicodedata
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.system.errors import FerryError

_STATUS = (
    *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
    *("--untracked-files=all", "--ignored=matching"),
)
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # a git hook sets these


class Change(NamedTuple):
    """A tracked file that differs from the commit."""

    is_staged_only: bool
    blobs: tuple[str, ...]  # the ids of its versions in the commit and in the index


class Repository(NamedTuple):
    """What `git status` says. Paths are from `top`, except for the absolute ones in `ignored`."""

    top: Path
    commit: str | None  # None before the first commit
    branch: str | None
    tags: bytes  # as `git show-ref` lists them
    changes: dict[str, Change]
    untracked: set[str]
    ignored: set[str]

    def within(self, folder: str, names: Container[str]) -> "Repository":
        """Return the same repository, since git has read every folder's `.gitignore` already."""
        return self

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        return _as_git_spells(path) in self.ignored

    def tracks(self, path: str) -> bool:
        """Say whether the path, or a file below it, is tracked."""
        if _as_git_spells(path) in self.ignored:
            return False
        return bool(Git(self.top, "--literal-pathspecs", "ls-files", "--", path).output())


class Git:
    """A git command that starts at once, so that several can run side by side."""

    def __init__(self, top: Path, *arguments: str) -> None:
        variables = {k: v for k, v in os.environ.items() if k not in _OF_ANOTHER_REPOSITORY}
        variables.update(LC_ALL="C", GIT_CEILING_DIRECTORIES=str(top.parent))
        self._top = top
        self._process = subprocess.Popen(
            ["git", "--no-optional-locks", "--no-replace-objects", "-C", top, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
        )

    def output(self, request: bytes = b"", *, may_fail: bool = False) -> bytes:
        output, complaint = self._process.communicate(request)
        if self._process.returncode and not may_fail:
            words = "\n    ".join(complaint.decode(errors="replace").strip().splitlines())
            raise FerryError(
                f"git cannot read the repository {self._top}:\n    {words}",
                "what git says there, until `git status` works in that folder",
            )
        return output


def read(top: Path) -> Repository | None:
    """Return the state of the repository at `top`, or None if its `.git` is only a remnant."""
    status, tags = Git(top, *_STATUS), Git(top, "show-ref", "--tags", "--dereference")
    found = Repository(top, None, None, tags.output(may_fail=True), {}, set(), set())
    try:
        lines = os.fsdecode(status.output()).split("\0")
    except FerryError as error:
        if "not a git repository" in error.message:
            return None
        raise
    for line in lines:
        kind, _, rest = line.partition(" ")
        if kind == "!":
            found.ignored.add(_as_git_spells(f"{top}/{rest.rstrip('/')}"))
        elif kind == "?":
            found.untracked.add(rest)
        elif kind == "1":
            states, *_, in_commit, in_index, path = rest.split(" ", 7)
            found.changes[path] = Change(states[1] == ".", (in_commit, in_index))
        elif kind == "u":  # a conflict
            *_, base, ours, theirs, path = rest.split(" ", 9)
            found.changes[path] = Change(False, (base, ours, theirs))
        elif rest.startswith("branch.oid ") and rest != "branch.oid (initial)":
            found = found._replace(commit=rest.partition(" ")[2])
        elif rest.startswith("branch.head ") and rest != "branch.head (detached)":
            found = found._replace(branch=rest.partition(" ")[2])
    return found


def _as_git_spells(path: str) -> str:
    """Compose accents, as git does on macOS, where the filesystem may list them decomposed."""
    return path if path.isascii() else unicodedata.normalize("NFC", path)
