"""Finds the project that a folder belongs to. Only a `ferry.toml` makes home a project."""

import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

_MARKERS = ("ferry.toml", "pyproject.toml", ".git")


def find_project(here: Path) -> Path:
    """Return the nearest folder upward that has a project's marker, or else `here`."""
    return next(filter(has_marker, folders_up_to_home(here)), here)


def repository_top(project: Path) -> Path | None:
    return next((each for each in folders_up_to_home(project) if (each / ".git").exists()), None)


def has_marker(folder: Path) -> bool:
    """Say whether the folder is the top of a project. In a home, only `ferry.toml` counts."""
    markers = _MARKERS[:1] if holds_home(folder) else _MARKERS
    return any((folder / marker).exists() for marker in markers)


def folders_up_to_home(folder: Path) -> Iterator[Path]:
    """Yield the folder and its parents, stopping before the home folder and those above it."""
    yield folder
    yield from takewhile(lambda parent: not holds_home(parent), folder.parents)


def holds_home(folder: Path) -> bool:
    """Say whether the folder is the user's home, or one above it."""
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)
