"""File operations that the standard library lacks."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import math
import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterable, Iterator, Sequence, TypeVar

CHUNK_BYTES = 512 * 1024

_Result = TypeVar("_Result")

_MOST_SYNCED_SINGLY = 16  # syncing a whole filesystem also waits for what others have written
_FICLONE = 0x40049409
_REFLINK_FROM_BYTES = 64 * 1024


def again_if_stale(action: Callable[[], _Result]) -> _Result:
    """Repeat a read that failed because another host replaced the file on NFS meanwhile."""
    for pause_s in (0, 0.01, 0.1, 1):
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause_s)
    return action()


def private_folder(path: Path) -> Path:
    """Create `path` and any missing parents, accessible only to their owner."""
    try:
        path.mkdir(0o700, exist_ok=True)
    except FileNotFoundError:
        private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
    return path


def names_in(folder: Path) -> list[str]:
    """List a folder that may not exist, leaving out hidden names such as temporary files."""
    try:
        names = again_if_stale(lambda: os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [name for name in names if not name.startswith(".")]


@contextmanager
def opened_folder(path: str) -> Iterator[int]:
    """Yield a descriptor, by which the folder's files are found without walking their paths."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def refresh_nfs_cache(folder: Path) -> None:
    """List the folder, which makes NFS drop its cached "no such file" answers for it."""
    names_in(folder)


def read_small(path: str, size: int) -> bytes:
    """Read up to `size` bytes in three system calls, under half as many as `open` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return read_up_to(descriptor, size)
    finally:
        os.close(descriptor)


def read_up_to(descriptor: int, size: int) -> bytes:
    content = os.read(descriptor, size)
    while len(content) < size and (more := os.read(descriptor, size - len(content))):
        content += more
    return content


def write_small(path: str, content: memoryview, mode: int, mtime_ns: int | None = None) -> None:
    """Make a new file in as few system calls as can be."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write_all(descriptor, content)
        if mtime_ns is not None:
            os.utime(descriptor, ns=(mtime_ns, mtime_ns))
    finally:
        os.close(descriptor)


def read_chunks(path: str | Path, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while stop is None or start < stop:
            chunk = file.read(CHUNK_BYTES if stop is None else min(CHUNK_BYTES, stop - start))
            if not chunk:
                return
            start += len(chunk)
            yield chunk


def hash_of(path: str | Path, size: int | None = None) -> hashlib._Hash:
    """Hash a file or its first `size` bytes, and return the hasher so that more can be added."""
    hasher = hashlib.sha256()
    for chunk in read_chunks(path, stop=size):
        hasher.update(chunk)
    return hasher


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_and_size(chunks: Iterable[bytes]) -> tuple[str, int]:
    hasher, size = hashlib.sha256(), 0
    for chunk in chunks:
        hasher.update(chunk)
        size += len(chunk)
    return hasher.hexdigest(), size


def copy_file(source: str | Path, target: str | Path, size: int, mode: int, mtime_ns: int) -> None:
    """Make a new, independent file: a reflink where the filesystem has them, else a copy."""
    again_if_stale(lambda: _copy_once(source, target, size, mode, mtime_ns))


def _copy_once(source: str | Path, target: str | Path, size: int, mode: int, mtime_ns: int) -> None:
    reader = os.open(source, os.O_RDONLY)
    try:
        writer = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if size < _REFLINK_FROM_BYTES or not _reflink(reader, writer):
                while size > 0 and (chunk := os.read(reader, min(size, 4 * CHUNK_BYTES))):
                    write_all(writer, chunk)
                    size -= len(chunk)
            os.fchmod(writer, mode)
            os.utime(writer, ns=(mtime_ns, mtime_ns))
        except OSError:
            os.unlink(target)
            raise
        finally:
            os.close(writer)
    finally:
        os.close(reader)


def _reflink(reader: int, writer: int) -> bool:
    with suppress(OSError):
        fcntl.ioctl(writer, _FICLONE, reader)
        return True
    return False


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def start_writeback(descriptor: int) -> None:
    """Start writing a file to disk now, so that a later `sync` waits less. Only Linux can."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(paths: Sequence[str]) -> None:
    """Sync files that are on one filesystem. Linux does many at once for little more than one."""
    if sys.platform == "linux" and len(paths) > _MOST_SYNCED_SINGLY:
        import ctypes

        with opened_folder(os.path.dirname(paths[0])) as descriptor:
            if ctypes.CDLL(None).syncfs(descriptor) == 0:
                return
    for path in paths:  # if `syncfs` failed, this also raises the cause
        sync(path)


def free_bytes(path: Path) -> int:
    disk = os.statvfs(path)
    return disk.f_bavail * disk.f_frsize


def free_files(path: Path) -> float:
    """Return how many more files may be made. Some filesystems do not count them."""
    disk = os.statvfs(path)
    return disk.f_favail if disk.f_files else math.inf


def remove(path: Path) -> None:
    """Delete a file or a whole folder, read-only parts included. Links are not followed."""
    with suppress(FileNotFoundError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        path.chmod(0o700)
        for child in list(path.iterdir()):
            remove(child)
        path.rmdir()
