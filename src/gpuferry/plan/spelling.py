"""Finds the stored spelling of a path, on filesystems that ignore case and the form of accents.

On macOS, `Train.py` opens `train.py`, and an accent may be one character or two. On a host, a
name has only the spelling with which it was sent.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_QUOTED = re.compile(r"""(["'])([^"'\n]{1,200})\1""")


def as_stored(path: str, here: Path) -> str:
    """Return the path with each name as its folder lists it. A name that is not found is kept."""
    names = path.split("/")
    for number, name in enumerate(names):
        folder = os.path.join(here, "/".join([*names[:number], ""]))
        # Listing is slow, so look an ASCII name up only if it also exists with its case swapped.
        other = name.swapcase()
        may_differ = not name.isascii() or (other != name and os.path.lexists(folder + other))
        if may_differ and os.path.lexists(folder + name):
            with suppress(OSError):
                if name not in (listed := os.listdir(folder)):
                    names[number] = next((n for n in listed if _folded(n) == _folded(name)), name)
    return "/".join(names)


def argument_as_stored(word: str, here: Path) -> str:
    """Respell an argument, or the value of its `NAME=`, if it reads as a relative path."""
    before, equals, value = word.rpartition("=")
    return before + equals + as_stored(value, here) if _reads_as_path(value) else word


def misspelt_in(text: str, here: Path) -> Iterator[tuple[str, str]]:
    """Yield each quoted path that is stored under another spelling, with that spelling."""
    for path in sorted({match[2] for match in _QUOTED.finditer(text)}):
        if _reads_as_path(path) and (stored := as_stored(path, here)) != path:
            yield path, stored


def ignores_case(folder: Path) -> bool:
    return os.path.lexists(folder.parent / folder.name.swapcase())


def _reads_as_path(word: str) -> bool:
    """Say whether the word looks like a relative path. `--name Data` does not mean `data/`."""
    return not word.startswith("/") and ("/" in word or "." in word or not word.isascii())


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
