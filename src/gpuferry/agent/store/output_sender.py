"""Sends the output files that a client asks for, while the job may be changing them."""

from __future__ import annotations

import errno
import os
import time
from typing import Iterable

from gpuferry.agent.store import scanning
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.rpc import delta
from gpuferry.core.rpc.download import PACK_BYTES, OutputReport, OutputRequest
from gpuferry.core.rpc.file_stream import resume_file
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files

_PACK_FILES = 1000
_BEHIND_A_LINK = "it is behind a link"


class OutputSender:
    """Serves one download. With `only_closed`, it passes over files that the job has open."""

    def __init__(self, job: Job, channel: Channel, *, only_closed: bool) -> None:
        self._task = job.task
        self._channel = channel
        self._only_closed = only_closed
        self._is_active, self._began_ns = job.task.status().is_active, time.time_ns()
        self._being_written = scanning.open_for_writing(job) if self._is_active else set()
        self._real_folders: dict[str, str] = {}  # by their paths in the tree
        self._reports: list[OutputReport] = []
        self._pack = bytearray()

    def send(self, requests: Iterable[OutputRequest]) -> None:
        for request in requests:
            try:
                path = self._real_path(request.path)
                if self._only_closed and path in self._being_written:
                    raise PermissionError(0, "the job has it open")
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError as error:
                problem = _BEHIND_A_LINK if error.errno == errno.ELOOP else error.strerror
                self._reports.append(OutputReport(problem))
                continue
            try:
                self._send_file(descriptor, path, request)
            finally:
                os.close(descriptor)
            if len(self._pack) >= PACK_BYTES or len(self._reports) >= _PACK_FILES:
                self._send_pack()
        self._send_pack()

    def _real_path(self, path: str) -> str:
        folder, _, name = tree.check_path(path).rpartition("/")
        if folder not in self._real_folders:
            sandbox, source = (
                self._task.sandbox,
                self._task.locate(f"{folder}/_".lstrip("/")).parent,
            )
            real = source.resolve()
            if real != sandbox.resolve().parent / source.relative_to(sandbox.parent):
                raise PermissionError(0, _BEHIND_A_LINK)
            self._real_folders[folder] = str(real)
        return f"{self._real_folders[folder]}/{name}"

    def _send_file(self, descriptor: int, path: str, request: OutputRequest) -> None:
        info = os.fstat(descriptor)
        if info.st_size <= PACK_BYTES:
            content = files.read_up_to(descriptor, info.st_size)
            digest = files.digest_of(content)
            is_wanted = digest != request.prefix_digest
            self._pack += content if is_wanted else b""
            self._reports.append(self._report(path, info, len(content), digest, is_wanted))
            return
        self._send_pack()
        basis = delta.Signature(*request.basis) if request.basis else None
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            size, digest = resume_file(
                self._channel, file, info.st_size, request.offset, request.prefix_digest, basis
            )
        self._channel.send({"report": self._report(path, info, size, digest, False)})

    def _report(
        self, path: str, before: os.stat_result, size: int, digest: str, is_in_pack: bool
    ) -> OutputReport:
        is_unsettled = self._is_active and (
            path in self._being_written
            or before.st_mtime_ns >= self._began_ns
            or _ctime_ns(path) != before.st_ctime_ns
        )
        times = before.st_mtime_ns, before.st_ctime_ns
        return OutputReport(None, before.st_mode, size, *times, digest, is_unsettled, is_in_pack)

    def _send_pack(self) -> None:
        if self._reports:
            self._channel.send({"pack": self._reports})
            self._channel.send_bytes(bytes(self._pack))
            self._channel.send({})
            self._reports, self._pack = [], bytearray()


def _ctime_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except FileNotFoundError:
        return None
