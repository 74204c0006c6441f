"""The hidden folder in which downloads wait until they are whole, verified and on disk."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from gpuferry.core.model.tree import Tree
from gpuferry.core.rpc.download import PACK_BYTES
from gpuferry.core.system import files

# Names that every filesystem accepts, and keeps distinct unless they differ only in case.
_PORTABLE_NAME = re.compile(
    r"(?!(con|prn|aux|nul|com\d|lpt\d)\b)\w([\w.,=+@ -]{0,120}\w)?", re.ASCII | re.IGNORECASE
)
_MOST_TRIES_TO_LOCK = 100


class StagingArea:
    """Where the files of one listing of a job's outputs wait, also from one pull to the next.

    The small files of a folder wait under their own names in a subfolder, so that one rename can
    put them all in place. Every other file waits under a hash of its path.
    """

    def __init__(self, folder: Path, listed: Tree) -> None:
        self.folder = folder
        self._listed = listed
        self._subfolders: dict[str, str] = {}  # by the job's folder that each one stands for
        self._made: set[str] = set()

    def subfolder_of(self, path: str) -> str | None:
        """Return the subfolder in which a listed file waits, if it waits in one."""
        if path not in self._under_own_names:
            return None
        parent = path.rpartition("/")[0]
        if parent not in self._subfolders:
            self._subfolders[parent] = self._hashed(f"{parent}/")
        return self._subfolders[parent]

    def place_of(self, path: str) -> str:
        subfolder = self.subfolder_of(path)
        return f"{subfolder}/{path.rpartition('/')[2]}" if subfolder else self._hashed(path)

    def prepare(self, path: str) -> str:
        """Return where a listed file waits, after making its subfolder."""
        if (subfolder := self.subfolder_of(path)) and subfolder not in self._made:
            os.makedirs(subfolder, exist_ok=True)
            self._made.add(subfolder)
        return self.place_of(path)

    def contents(self) -> set[str]:
        """Return the files that are waiting, whole or in part."""
        return {f"{parent}/{name}" for parent, _, names in os.walk(self.folder) for name in names}

    def keep_only(self, paths: Iterable[str]) -> None:
        """Remove what is waiting for any file but these."""
        if staged := self.contents():
            for unwanted in staged.difference(map(self.place_of, paths)):
                files.remove(Path(unwanted))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the area and keep other pulls out of it. Afterwards, remove it if it is empty."""
        lock = self._lock()
        try:
            yield
        finally:
            self._made.clear()
            for folder in (*self.folder.glob("*/"), self.folder, self.folder.parent):
                with suppress(OSError):
                    folder.rmdir()
            os.close(lock)

    def _lock(self) -> int:
        """Lock the area. Another pull may remove it at any moment until then."""
        for _ in range(_MOST_TRIES_TO_LOCK):
            with suppress(FileNotFoundError, FileExistsError), ExitStack() as on_failure:
                self.folder.mkdir(parents=True, exist_ok=True)
                on_failure.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
                with suppress(OSError):  # not every filesystem has locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(lock), self.folder.stat()):
                    on_failure.pop_all()
                    return lock
        raise OSError(f"{self.folder} cannot be made, as when a file or a link is in its way")

    @cached_property
    def _under_own_names(self) -> set[str]:
        """The small files with portable names, keeping one of any that differ only in case."""
        by_spelling = {
            path.casefold(): path
            for path, entry in self._listed.items()
            if entry.size <= PACK_BYTES and _PORTABLE_NAME.fullmatch(path.rpartition("/")[2])
        }
        return set(by_spelling.values())

    def _hashed(self, path: str) -> str:
        return f"{self.folder}/{files.digest_of(os.fsencode(path))[:32]}"
