"""Caches the hashes of a project's files, so that only changed files are read."""

import hashlib
import os
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.plan import homes, ignores

# Within one tick of a filesystem's clock, a file can change again without its time showing it.
_CLOCK_TICK_NS = 2 * 10**9
UNTRUSTED = 0  # the version of a file whose hash is not to be cached
_DIGEST_BYTES = 32


class Hashes:
    """The hashes of the files under one folder, by their versions.

    A project can have many files, so the cache is two arrays: sorted versions, and their hashes.
    Private keys are left out of it, so each launch reads them and recognises them again.
    """

    def __init__(self, top: Path) -> None:
        self._path = homes.cache_folder() / "hashes" / files.digest_of(bytes(top))[:24]
        self._versions, self._digests = array("q"), b""
        with suppress(OSError), open(self._path, "rb") as file:
            count, rest = divmod(os.fstat(file.fileno()).st_size, 8 + _DIGEST_BYTES)
            if not rest:
                self._versions.fromfile(file, count)
                self._digests = file.read()

    def find(self, version: int) -> str | None:
        place = bisect_left(self._versions, version)
        if version == UNTRUSTED or self._versions[place : place + 1].tolist() != [version]:
            return None
        return self._digests[place * _DIGEST_BYTES : (place + 1) * _DIGEST_BYTES].hex()

    def save(self, versions: Sequence[int], digests: Sequence[str]) -> None:
        """Replace the cache with these, except for the versions that are `UNTRUSTED`."""
        earlier, self._versions, self._digests = self._versions, array("q"), b""
        # One number for each pair takes half the memory of sorting by a key.
        pairs = sorted(v << 32 | place for place, v in enumerate(versions) if v != UNTRUSTED)
        if (current := array("q", (pair >> 32 for pair in pairs))) == earlier:
            return
        temporary = tempfiles.name_for(self._path)
        with suppress(OSError):
            files.private_folder(self._path.parent)
            with open(temporary, "wb") as file:
                file.write(current)
                file.writelines(bytes.fromhex(digests[pair % 2**32]) for pair in pairs)
            temporary.replace(self._path)
        temporary.unlink(missing_ok=True)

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


def version_of(path: str, info: os.stat_result) -> int:
    """Return a 64-bit number that changes with a file's content, or `UNTRUSTED`."""
    if info.st_ctime_ns >= settled_before_ns():
        return UNTRUSTED
    place = crc32(os.fsencode(path))  # on some mounts, inode numbers repeat
    return hash((place, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
