"""Caches the hashes of a project's files, so that only changed files are read."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.plan import homes, ignores

# Within one tick of a filesystem's clock, a file can change again without its time showing it.
_CLOCK_TICK_NS = 2 * 10**9


class Hashes:
    """The hashes of the files under one folder, and which of them are private keys."""

    def __init__(self, top: Path) -> None:
        self._path = homes.cache_folder() / "hashes" / f"{files.digest_of(bytes(top))[:24]}.json"
        record = records.read_cache(self._path)
        self._known: dict[str, str] = record.get("hashes", {})
        self.private_keys: set[str] = set(record.get("private_keys", ()))  # their hashes
        self._current: dict[str, str] = {}
        self._settled_ns = settled_before_ns()
        self.new: set[str] = set()  # hashes that no earlier scan saw, so no host is likely to have

    def knows(self, version: str) -> bool:
        return version in self._known

    def of(self, path: str, version: str, advance: Callable[[int], None]) -> str:
        """Return a file's hash, reading it only if this version is new."""
        _, size, _, ctime_ns = version.split()
        digest = self._known.get(version)
        if digest is None:
            digest, is_key = read(path, int(size), advance)
            self.new.add(digest)
            if is_key:
                self.private_keys.add(digest)
        if int(ctime_ns) < self._settled_ns:
            self._current[version] = digest
        return digest

    def save(self) -> None:
        if self._current != self._known:
            with suppress(OSError):
                files.private_folder(self._path.parent)
                record = {"hashes": self._current, "private_keys": list(self.private_keys)}
                records.write(self._path, record)
        self._known, self._current = {}, {}  # the client may stay for days

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)


def read(path: str, size: int, advance: Callable[[int], None]) -> tuple[str, bool]:
    """Return a file's hash, and whether it holds a private key."""
    try:
        if size <= ignores.MAX_KEY_BYTES:
            content = files.read_small(path, size)
            advance(size)
            return files.digest_of(content), ignores.has_private_key(content)
        hasher = hashlib.sha256()
        for chunk in files.read_chunks(path, stop=size):
            hasher.update(chunk)
            advance(len(chunk))
    except OSError as error:
        hint = "give yourself the right to read it; in a project, .ferryignore can leave it behind"
        raise FerryError(f"cannot read {path}: {error.strerror}", hint) from None
    return hasher.hexdigest(), False


def settled_before_ns() -> int:
    """Return the time before which a file has to have changed for its hash to be cached."""
    return time.time_ns() - _CLOCK_TICK_NS


def version_of(info: os.stat_result) -> str:
    """Return a string that changes with a file's content, in a fifth of the memory of `info`."""
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
