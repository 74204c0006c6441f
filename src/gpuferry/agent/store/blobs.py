"""A host's store of file content by SHA-256, so that nothing has to be uploaded twice."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Container, Iterable, Iterator

from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry
from gpuferry.core.rpc.file_stream import hashed, write_chunks
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.core.system.processes import owner_of
from gpuferry.core.system.this_agent import host_name

# `--data` shows blobs through hard links, where root or a chmod can write to them. A blob's mtime
# is set to a multiple of this ("sealed"), so any write shows, and the blob then counts as missing.
SEAL_NS = 1024 * 10**9
_PART_BYTES = 256 * 1024  # of a tree that is read piece by piece
_SILENCE_S = 120  # a partial blob that is unchanged this long has lost its client


class _Damaged(FerryError):
    pass


def is_sealed(info: os.stat_result, size: int | None) -> bool:
    return info.st_mtime_ns % SEAL_NS == 0 and size in (None, info.st_size)


def seal_time_ns() -> int:
    return time.time_ns() // SEAL_NS * SEAL_NS


class BlobStore:
    """Read-only files named by their hashes, and the partial ones that are still arriving."""

    def __init__(self, root: Root) -> None:
        self._folder = str(root.store)
        self._partial = root.partial
        self._verified: set[str] = set()

    def path(self, digest: str) -> str:
        return f"{self._folder}/{tree.check_digest(digest)[:2]}/{digest}"

    def has(self, digest: str, size: int | None = None) -> bool:
        try:
            return is_sealed(os.stat(self.path(digest)), size)
        except FileNotFoundError:
            return False

    def entries(self, digest: str) -> Iterator[tuple[str, Entry]]:
        """Return a tree's entries in the order of their paths, without holding them all."""
        path = self.path(digest)
        if digest not in self._verified:
            if files.again_if_stale(lambda: files.hash_of(path)).hexdigest() != digest:
                os.unlink(path)
                raise _Damaged(f"a file list on {host_name()} was damaged", "run it again")
            self._verified.add(digest)
        return tree.decode_in_parts(_read_replaceable(path))

    def entries_if_intact(self, digest: str) -> Iterator[tuple[str, Entry]]:
        """Return a tree's entries, or none if it is missing or damaged.

        A purge of the tree must not put a job's outputs out of reach.
        """
        try:
            return self.entries(digest)
        except (FileNotFoundError, _Damaged):
            return iter(())

    def missing(self, trees: Iterable[str], least_bytes: int = 0) -> Iterator[tuple[str, int]]:
        """Yield the hash and size of these trees' absent blobs of at least `least_bytes`."""
        for digest in trees:
            for _, (kind, _, size, _, content) in self.entries(digest):
                if kind == tree.FILE and size >= least_bytes and not self.has(content, size):
                    yield content, size

    def partial_sizes(self) -> dict[str, int]:
        """Return how many bytes have arrived of each partial blob."""
        sizes: dict[str, int] = {}
        for name in files.names_in(self._partial):
            digest = name.partition(".")[0]
            sizes[digest] = max(sizes.get(digest, 0), _size_of(self._partial / name))
        return sizes

    def drop_partials(self, digests: Container[str]) -> None:
        """Remove what has arrived of these blobs, unless another process is still adding to it."""
        for name in files.names_in(self._partial):
            digest, pid, host = name.split(".", 2)
            is_ours = (int(pid), host) == (os.getpid(), os.uname().nodename)
            with suppress(FileNotFoundError):
                # By the ctime, since a blob's mtime is set back just before it is stored.
                is_silent = time.time() - (self._partial / name).stat().st_ctime > _SILENCE_S
                if digest in digests and (is_ours or is_silent or _has_ended(int(pid), host)):
                    (self._partial / name).unlink()

    def receive(self, digest: str, chunks: Iterable[bytes], offset: int = 0) -> None:
        """Store a blob from `offset` on. If the chunks break off, what came is kept for later."""
        files.private_folder(self._partial)
        temporary = (
            self._partial / f"{tree.check_digest(digest)}.{os.getpid()}.{os.uname().nodename}"
        )
        hasher = self._continue_partial(digest, temporary, offset) if offset else hashlib.sha256()
        write_chunks(temporary, hashed(chunks, hasher), append=bool(offset))
        if hasher.hexdigest() != digest:
            temporary.unlink()
            raise ContentChanged(digest)
        self._seal(temporary, digest)

    def add(self, content: bytes) -> str:
        digest = files.digest_of(content)
        self.receive(digest, [content])
        return digest

    def add_copy(self, source: Path, entry: Entry) -> None:
        if not self.has(entry.content, entry.size):
            temporary = tempfiles.name_for(files.private_folder(self._partial) / entry.content)
            files.copy_file(source, temporary, entry.size, 0o600, 0)
            self._seal(temporary, entry.content)

    def _seal(self, temporary: Path, digest: str) -> None:
        sealed_ns = seal_time_ns()
        os.chmod(temporary, 0o444)
        os.utime(temporary, ns=(sealed_ns, sealed_ns))
        target = self.path(digest)
        files.private_folder(Path(target).parent)
        os.replace(temporary, target)

    def _continue_partial(self, digest: str, temporary: Path, offset: int) -> hashlib._Hash:
        donor = max(self._partial.glob(f"{digest}.*"), key=_size_of, default=None)
        if donor is None:
            raise ContentChanged(digest)
        _, pid, host = donor.name.split(".", 2)
        try:
            if donor == temporary or _has_ended(int(pid), host):
                os.replace(donor, temporary)
            else:  # its writer may still be at work
                temporary.unlink(missing_ok=True)
                files.copy_file(donor, temporary, offset, 0o600, time.time_ns())
        except FileNotFoundError:
            raise ContentChanged(digest) from None
        os.truncate(temporary, offset)
        return files.hash_of(temporary)


def _read_replaceable(path: str) -> Iterator[bytes]:
    """Read a blob, reopening it for each part.

    Another host may store the blob again meanwhile, which on NFS makes an open file stale.
    """
    offset = 0

    def read_part() -> bytes:
        return b"".join(files.read_chunks(path, offset, offset + _PART_BYTES))

    while part := files.again_if_stale(read_part):
        yield part
        offset += len(part)


def _has_ended(pid: int, host: str) -> bool:
    return host == os.uname().nodename and owner_of(pid) is None


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
