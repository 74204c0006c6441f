"""Reads content for uploads, and downloads outputs, which it verifies and can resume."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry
from gpuferry.core.rpc import delta
from gpuferry.core.rpc.download import OutputReport, OutputRequest
from gpuferry.core.rpc.file_stream import FileReceiver, hashed, tap, write_chunks
from gpuferry.core.rpc.supply import Advance, Source
from gpuferry.core.system import files
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.link.client import AgentClient
from gpuferry.link.staging import StagingArea

_DAMAGED = "it arrived damaged"


def from_file(path: str, size: int, digest: str) -> Source:
    def read(offset: int) -> Iterator[bytes]:
        try:
            yield from files.read_chunks(path, offset, size)
        except FileNotFoundError:
            raise ContentChanged(digest) from None

    return read


def from_chunks(generate: Callable[[], Iterable[bytes]]) -> Source:
    def read(offset: int) -> Iterator[bytes]:
        for chunk in generate():
            yield chunk[offset:]
            offset = max(offset - len(chunk), 0)

    return read


def from_hosts(agents: Sequence[AgentClient], digest: str) -> Source:
    def read(offset: int) -> Iterator[bytes]:
        for agent in agents:
            with agent.open_blob(digest, offset) as channel:
                yield from channel.chunks()
                if channel.result():
                    return
        raise FerryError(f"{agents[0].name} no longer has all of that job's files", "ferry run")

    return read


class Download(NamedTuple):
    """A file that has come whole, and waits in the staging area."""

    path: str
    staged: str
    entry: Entry  # with its hash
    ctime_ns: int  # on the host
    is_unsettled: bool  # the job may be in the middle of writing it


class FailedDownload(NamedTuple):
    path: str
    problem: str


class Downloader:
    """Fetches a job's outputs into `staging`, going on from what is there.

    If the folder `earlier` has a version of a large file, only the changed blocks are fetched.
    """

    def __init__(self, staging: StagingArea, earlier: Path, advance: Advance) -> None:
        self._staging = staging
        self._earlier = earlier
        self._advance = advance
        self._hashers: dict[str, hashlib._Hash] = {}  # of the parts that are staged already

    def fetch(
        self, agent: AgentClient, job_id: str, wanted: tree.Tree, *, only_closed: bool = False
    ) -> Iterator[Download | FailedDownload]:
        begun = self._staging.contents()
        requests = [self._request(path, entry, begun) for path, entry in wanted.items()]
        by_changes = {request.path for request in requests if request.basis}
        call = partial(self._fetch, agent, job_id, only_closed=only_closed)
        # A delta damaged by a checksum collision or a changed basis is fetched again, whole.
        again = []
        all_new = (r.path for r in requests if not (r.basis or r.offset))
        for item in call(requests, sum(wanted[path].size for path in all_new)):
            if item.path in by_changes and item == FailedDownload(item.path, _DAMAGED):
                again.append(OutputRequest(item.path))
            else:
                yield item
        if again:
            yield from call(again, 0)

    def _fetch(
        self,
        agent: AgentClient,
        job_id: str,
        requests: Sequence[OutputRequest],
        expected_bytes: int,
        *,
        only_closed: bool,
    ) -> Iterator[Download | FailedDownload]:
        with (
            agent.open_download(job_id, requests, only_closed=only_closed) as channel,
            agent.link.with_lanes(channel) as expect,
        ):
            receiver, pending = FileReceiver(channel), iter(requests)
            expect(expected_bytes)
            for header in receiver:
                expect(0)
                if "pack" in header:
                    yield from self._unpack(header["pack"], b"".join(receiver.chunks()), pending)
                else:
                    yield self._receive(receiver, header["offset"], _next(pending), expect)

    def _request(self, path: str, entry: Entry, begun: set[str]) -> OutputRequest:
        request = OutputRequest(path)
        if begun and (staged := self._staging.place_of(path)) in begun:
            hasher = self._hashers[path] = files.hash_of(staged)
            request = OutputRequest(path, os.stat(staged).st_size, hasher.hexdigest())
        if entry.size >= delta.LARGE_BYTES and (self._earlier / path).is_file():
            with suppress(OSError):
                return request._replace(basis=delta.signature_of(f"{self._earlier}/{path}"))
        return request

    def _unpack(
        self, rows: Sequence[Sequence[object]], pack: bytes, pending: Iterator[OutputRequest]
    ) -> Iterator[Download | FailedDownload]:
        start = 0
        for report in (OutputReport._make(row) for row in rows):
            request = _next(pending)
            staged, digest = self._staging.prepare(request.path), request.prefix_digest
            if report.is_in_pack:
                content, start = memoryview(pack)[start : start + report.size], start + report.size
                if request.path in self._hashers:
                    os.unlink(staged)
                files.write_small(staged, content, report.mode & 0o777 | 0o600, report.mtime_ns)
                digest = files.digest_of(content)
            self._advance(report.size)
            yield _verified(request.path, staged, report, digest)

    def _receive(
        self, receiver: FileReceiver, offset: int, request: OutputRequest, expect: Advance
    ) -> Download | FailedDownload:
        staged = self._staging.prepare(request.path)
        hasher = self._hashers[request.path] if offset else hashlib.sha256()
        if not offset:
            files.remove(Path(staged))
        self._advance(offset)
        basis = f"{self._earlier}/{request.path}" if request.basis else None

        def observe(chunk: bytes) -> None:
            self._advance(len(chunk))
            expect(0)

        chunks = tap(hashed(receiver.chunks(basis), hasher), observe)
        write_chunks(Path(staged), chunks, append=True, will_sync=True)
        report = OutputReport._make(receiver.trailer["report"])
        return _verified(request.path, staged, report, hasher.hexdigest())


def _next(pending: Iterator[OutputRequest]) -> OutputRequest:
    if (request := next(pending, None)) is None:
        raise FerryError("the host has sent a file that was not asked for")
    return request


def _verified(
    path: str, staged: str, report: OutputReport, digest: str
) -> Download | FailedDownload:
    if report.problem or report.digest != digest:
        files.remove(Path(staged))
        return FailedDownload(path, report.problem or _DAMAGED)
    entry = Entry(tree.FILE, report.mode, report.size, report.mtime_ns, digest)
    return Download(path, staged, entry, report.ctime_ns, report.is_unsettled)
