"""The hidden folder in which downloads wait until they are whole, verified and on disk."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from gpuferry.core.model.tree import Tree
from gpuferry.core.rpc.download import PACK_BYTES
from gpuferry.core.system import files

# Every filesystem takes such a name, and tells it from all others but for its case.
_PORTABLE_NAME = re.compile(r"\w([\w.,=+@ -]{0,120}\w)?", re.ASCII)


class StagingArea:
    """Where the files of one listing of a job's outputs wait, also from one pull to the next.

    The small files of a folder wait together in a bundle, under their own names, so that one
    rename can put them all in place. Every other file waits under a hash of its path.
    """

    def __init__(self, folder: Path, listed: Tree) -> None:
        self.folder = folder
        self._listed = listed
        self._bundles: dict[str, str] = {}  # by the folder that each one stands for
        self._made: set[str] = set()

    def bundle_of(self, path: str) -> str | None:
        """Return the bundle in which a listed file waits, if it waits in one."""
        if path not in self._bundled:
            return None
        parent = path.rpartition("/")[0]
        if parent not in self._bundles:
            self._bundles[parent] = self._hashed(f"{parent}/")
        return self._bundles[parent]

    def place_of(self, path: str) -> str:
        bundle = self.bundle_of(path)
        return f"{bundle}/{path.rpartition('/')[2]}" if bundle else self._hashed(path)

    def prepare(self, path: str) -> str:
        """Return where a listed file waits, after making its bundle."""
        if (bundle := self.bundle_of(path)) and bundle not in self._made:
            os.makedirs(bundle, exist_ok=True)
            self._made.add(bundle)
        return self.place_of(path)

    def contents(self) -> set[str]:
        """Return the files that are waiting, whole or in part."""
        return {f"{parent}/{name}" for parent, _, names in os.walk(self.folder) for name in names}

    def keep_only(self, paths: Iterable[str]) -> None:
        if staged := self.contents():
            for unwanted in staged.difference(map(self.place_of, paths)):
                os.unlink(unwanted)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the area and keep other pulls out of it. Afterwards, remove it if it is empty."""
        while True:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.folder, os.O_RDONLY)
            except (FileNotFoundError, FileExistsError):
                if not self.folder.parent.parent.is_dir() or self.folder.parent.is_file():
                    raise
                continue  # another pull has just tidied up
            with suppress(OSError):  # without locks, the hashes still catch a collision
                fcntl.flock(lock, fcntl.LOCK_EX)
            if self.folder.exists():  # else the pull that we waited for has removed it
                break
            os.close(lock)
        try:
            yield
        finally:
            self._made.clear()
            for folder in (*self.folder.glob("*/"), self.folder, self.folder.parent):
                with suppress(OSError):
                    folder.rmdir()
            os.close(lock)

    @cached_property
    def _bundled(self) -> set[str]:
        """The small files with portable names. Of those that differ only in case, it has one."""
        by_spelling = {
            path.casefold(): path
            for path, entry in self._listed.items()
            if entry.size <= PACK_BYTES and _PORTABLE_NAME.fullmatch(path.rpartition("/")[2])
        }
        return set(by_spelling.values())

    def _hashed(self, path: str) -> str:
        return f"{self.folder}/{files.digest_of(os.fsencode(path))[:32]}"
