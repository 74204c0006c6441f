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
    """Holds the hash of each listed file in one folder, by that file's place in the list.

    A project can have many files, so the cache is two arrays: sorted versions, and their hashes.
    Private keys are never cached, so each launch reads them and recognises them again.
    """

    def __init__(self, top: Path, versions: Sequence[int]) -> None:
        self.unknown = array("L")  # the list positions of the files that have to be read
        self._path = _cache_path(top)
        self._versions = array("q", versions)
        self._digests = bytearray(len(versions) * _DIGEST_BYTES)
        cached_versions, cached_digests = self._load()
        for place, version in enumerate(versions):
            found = bisect_left(cached_versions, version)
            if found < len(cached_versions) and cached_versions[found] == version:
                self._digests[_span(place)] = cached_digests[_span(found)]
            else:
                self.unknown.append(place)
        has_new = any(versions[place] != UNTRUSTED for place in self.unknown)
        self._is_stale = has_new or len(cached_versions) != len(versions) - len(self.unknown)

    def __getitem__(self, place: int) -> str:
        return self._digests[_span(place)].hex()

    def read(self, place: int, path: str, size: int, advance: Callable[[int], None]) -> bool:
        """Hash a file that is `unknown`, and return whether it holds a private key."""
        digest, is_key = read(path, size, advance)
        self._digests[_span(place)] = bytes.fromhex(digest)
        if is_key:
            self._versions[place] = UNTRUSTED
        return is_key

    def save(self) -> None:
        """Replace the cache with these hashes, except for the versions that are `UNTRUSTED`."""
        if not self._is_stale:
            return
        # Packing each version and position into one int takes half the memory of sorting by a key.
        pairs = sorted(v << 32 | place for place, v in enumerate(self._versions) if v != UNTRUSTED)
        with suppress(OSError):
            files.private_folder(self._path.parent)
            with tempfiles.replacing(self._path) as temporary, open(temporary, "wb") as file:
                file.write(array("q", (pair >> 32 for pair in pairs)))
                file.writelines(self._digests[_span(pair % 2**32)] for pair in pairs)

    def _load(self) -> tuple[Sequence[int], bytes]:
        with suppress(OSError), open(self._path, "rb") as file:
            count, rest = divmod(os.fstat(file.fileno()).st_size, 8 + _DIGEST_BYTES)
            if not rest:
                return array("q", file.read(8 * count)), file.read()
        return (), b""


def forget(top: Path) -> None:
    _cache_path(top).unlink(missing_ok=True)


def _cache_path(top: Path) -> Path:
    return homes.cache_folder() / "hashes" / files.digest_of(bytes(top))[:24]


def _span(place: int) -> slice:
    return slice(place * _DIGEST_BYTES, (place + 1) * _DIGEST_BYTES)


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
    """Return the cutoff time: a file's hash is cached only if the file last changed before it."""
    return time.time_ns() - _CLOCK_TICK_NS


def version_of(path: str, info: os.stat_result) -> int:
    """Return a 64-bit number that changes with a file's content, or `UNTRUSTED`."""
    if info.st_ctime_ns >= settled_before_ns():
        return UNTRUSTED
    place = crc32(os.fsencode(path))  # on some mounts, inode numbers repeat
    return hash((place, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
