"""Finds packages whose binaries link a CUDA library that their environment does not have.

A wheel does not always declare its CUDA version, so a resolver can pair it with a framework that
was built for another.
"""

from __future__ import annotations

import csv
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from gpuferry.core.model.native import CUDA_LIBRARY
from gpuferry.core.system import elf

_SHARED_OBJECT = re.compile(r"\.so(\.[0-9]+)*$")


def unmet(prefix: Path) -> dict[str, list[str]]:
    """Return, by package and version, the CUDA libraries that it links and no package has."""
    binaries = dict(map(_binaries_of, sorted(prefix.glob("lib/*/site-packages/*.dist-info"))))
    everyones = [path for paths in binaries.values() for path in paths]
    # A bundled library is found by its soname, once its own package has loaded it.
    present = {name for path in everyones for name in (path.name, *elf.sonames(path))}
    found = {}
    for package, paths in binaries.items():
        needed = (name for path in paths for name in elf.needed(path))
        linked = set(filter(CUDA_LIBRARY.fullmatch, needed))
        # A package may have a binary for each CUDA, and load the one that fits.
        met = {_without_version(name) for name in linked & present}
        if missing := sorted(name for name in linked if _without_version(name) not in met):
            found[package] = missing
    return found


def warnings(unmet: Mapping[str, Sequence[str]], folders: Sequence[str]) -> Iterator[str]:
    """Yield a warning for each package whose libraries are not in `folders` or the system's."""
    for package, names in unmet.items():
        met = {_without_version(name) for name in names if host_has(name, folders)}
        if missing := [name for name in names if _without_version(name) not in met]:
            name = package.partition(" ")[0]
            yield (
                f"warning: {package} links {', '.join(missing)}, which the job does not have, so "
                f"it may fail to load; try --with a version of {name} that is built for the "
                "CUDA that `ferry env` shows, or --module"
            )


def _binaries_of(dist_info: Path) -> tuple[str, list[Path]]:
    paths = []  # conda does not always write a RECORD file
    with suppress(OSError), open(dist_info / "RECORD", newline="", encoding="utf-8") as record:
        paths = [row[0] for row in csv.reader(record) if row and _SHARED_OBJECT.search(row[0])]
    name, _, version = dist_info.stem.partition("-")
    return f"{name.replace('_', '-')} {version}", [dist_info.parent / path for path in paths]


def host_has(library: str, folders: Sequence[str]) -> bool:
    with suppress(OSError):
        if os.fsencode(f"/{library}\0") in Path("/etc/ld.so.cache").read_bytes():
            return True
    return any(os.path.exists(os.path.join(folder, library)) for folder in folders if folder)


def _without_version(library: str) -> str:
    return library.partition(".")[0]
