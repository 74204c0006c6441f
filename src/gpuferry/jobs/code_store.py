"""Keeps the source that each job was sent, so that it outlasts the job's host and later edits.

Content is stored once, compressed, under its hash. Large files are left to the host.
"""

import difflib
import hashlib
import heapq
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpuferry import backends
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.file_stream import tap
from gpuferry.core.rpc.supply import Supplier
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.index import KnownJob
from gpuferry.link import transfer
from gpuferry.link.client import AgentClient
from gpuferry.plan import homes

LARGEST_BYTES = 10**6
_MOST_NEW_BYTES, _MOST_NEW_FILES = 20 * 10**6, 5000  # for one job
_SOURCE_SUFFIXES = (".py", ".sh", ".ipynb", ".cu", ".cpp", ".h", ".toml", ".yaml", ".yml", ".cfg")

Read = Callable[[str], bytes | None]  # returns a path's content, or None if it is unavailable


def keep(digest: str, code: Tree, supplier: Supplier) -> None:
    """Store a tree and its small files, source code first. Skip any file edited since hashing."""
    with suppress(OSError):
        if _path(digest).exists():
            return
        stored = _Stored()
        new = (r for r in _without_git(code) if _is_small(r[1]) and r[1].content not in stored)
        room = _MOST_NEW_BYTES
        for _, entry in heapq.nsmallest(
            _MOST_NEW_FILES, new, key=lambda r: (not r[0].endswith(_SOURCE_SUFFIXES), r[1].size)
        ):
            if (room := room - entry.size) >= 0:
                _add(entry.content, supplier)
        _add(digest, supplier)


class Code:
    """The files that one job was sent. What is not kept here is read from its host."""

    def __init__(self, job: KnownJob, connections: ExitStack) -> None:
        self._job = job
        self._connections = connections
        self._agent: AgentClient | None = None
        digest = job.code or (None if job.is_cleaned else self._host().plan(job.id).cargo.code)
        if not (encoded := digest and self._read(digest)):
            raise FerryError(
                f"the code of job {job.id} is neither kept here nor on {job.target.name} any more",
                f"ferry show {job.id} for its commit",
            )
        self.entries = dict(_without_git(tree.decode(encoded)))

    def read(self, path: str) -> bytes | None:
        return self._read(self.entries[path].content)

    def chunks(self, path: str) -> Iterator[bytes]:
        """Yield a file's content. Raise if neither this machine nor the host has it."""
        digest = self.entries[path].content
        if (content := _load(digest)) is None:
            yield from transfer.from_hosts([self._host()], digest)(0)
        else:
            yield content

    def _read(self, digest: str) -> bytes | None:
        if (content := _load(digest)) is not None:
            return content
        with suppress(FerryError):
            return b"".join(transfer.from_hosts([self._host()], digest)(0))
        return None

    def _host(self) -> AgentClient:
        if not self._agent:
            from gpuferry.jobs import failover  # late, since every launch imports this module

            target = failover.by_any_host(self._job).target
            self._agent = self._connections.enter_context(backends.connect(target)).agent
        return self._agent


@contextmanager
def opened(job: KnownJob) -> Iterator[Code]:
    with ExitStack() as connections:
        yield Code(job, connections)


def fingerprint(digest: str) -> str | None:
    """Return a hash of a stored tree's paths and contents, without `.git`; None if not stored."""
    if not (encoded := _load(digest)):
        return None
    return files.digest_of(ascii(sorted(_contents(tree.decode(encoded)).items())).encode())


def changed_paths(one: Tree, other: Tree) -> list[str]:
    """Return the files and links that differ in content, or that only one tree has."""
    return sorted({path for path, _ in _contents(one).items() ^ _contents(other).items()})


def diff(old: Tree, read_old: Read, new: Tree, read_new: Read) -> Iterator[str]:
    """Yield the lines of a unified diff between two trees."""
    for path in changed_paths(old, new):
        before, after = _lines(path, old, read_old), _lines(path, new, read_new)
        yield from _differences(path, before, after, path in old, path in new)


def _lines(path: str, entries: Tree, read: Read) -> list[str] | None:
    """Return a file's lines, or None if it is binary, large or not kept."""
    if not (entry := entries.get(path)) or entry.kind == tree.FOLDER:
        return []
    if entry.kind == tree.LINK:
        return [entry.content]
    content = read(path) if entry.size <= LARGEST_BYTES else None
    if content is None or b"\0" in content:
        return None
    return list(io.StringIO(content.decode(errors="surrogateescape"), newline="\n"))


def _differences(
    path: str, before: list[str] | None, after: list[str] | None, was_there: bool, is_there: bool
) -> Iterator[str]:
    names = (f"a/{path}" if was_there else os.devnull, f"b/{path}" if is_there else os.devnull)
    # Equal lines, as for an added or deleted empty file, would give no diff at all.
    if before is None or after is None or before == after:
        yield "Files {} and {} differ\n".format(*names)
        return
    for line in difflib.unified_diff(before, after, *names):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


class _Stored:
    """Tells which hashes are in the store, by one listing of each of its folders."""

    def __init__(self) -> None:
        self._top = _path("00").parents[1]
        self._shards: dict[str, set[str]] = {}

    def __contains__(self, digest: str) -> bool:
        if (shard := digest[:1]) not in self._shards:
            self._shards[shard] = set(files.names_in(self._top / shard))
        return digest in self._shards[shard]


def _contents(code: Tree) -> dict[str, str]:
    return {path: entry.content for path, entry in _without_git(code) if entry.kind != tree.FOLDER}


def _is_small(entry: Entry) -> bool:
    return entry.kind == tree.FILE and entry.size <= LARGEST_BYTES


def _without_git(code: Tree) -> Iterator[tuple[str, Entry]]:
    return (row for row in code.items() if not tree.is_in_git_folder(row[0]))


def _add(digest: str, supplier: Supplier) -> None:
    temporary = tempfiles.name_for(files.private_folder(_path(digest).parent) / digest)
    packer, hasher = zlib.compressobj(1), hashlib.sha256()
    try:
        with open(temporary, "wb") as file:
            file.writelines(map(packer.compress, tap(supplier.source(digest)(0), hasher.update)))
            file.write(packer.flush())
        if hasher.hexdigest() == digest:
            temporary.replace(_path(digest))
    except FerryError:  # the file has gone
        pass
    finally:
        temporary.unlink(missing_ok=True)


def _load(digest: str) -> bytes | None:
    path = _path(tree.check_digest(digest))
    try:
        return zlib.decompress(path.read_bytes())
    except FileNotFoundError:
        return None
    except zlib.error:  # a power cut has left the stored file incomplete
        path.unlink(missing_ok=True)
        return None


def _path(digest: str) -> Path:
    return homes.state_folder() / "code" / digest[:1] / digest
