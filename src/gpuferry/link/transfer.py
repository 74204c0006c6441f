"""The client's uploads and downloads: streamed, verified, and resumed where they broke off."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.tree import Entry
from gpuferry.core.rpc.file_stream import FileReceiver, send_blob, tap, write_chunks
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.core.system.records import from_row
from gpuferry.link.client import AgentClient

Advance = Callable[[int], None]
Source = Callable[[int], Iterable[bytes]]  # a blob's bytes from an offset on


class Blob(NamedTuple):
    digest: str
    source: Source
    offset: int = 0


class Download(NamedTuple):
    path: str
    staged: Path
    entry: Entry | None  # with its hash; None if it could not be fetched
    ctime_ns: int = 0  # on the host
    problem: str | None = None
    unsettled: bool = False  # the job may be in the middle of writing it


def from_file(path: str, size: int, digest: str) -> Source:
    def read(offset: int) -> Iterator[bytes]:
        try:
            yield from files.read_chunks(path, offset, size)
        except FileNotFoundError:
            raise ContentChanged(digest) from None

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


def upload(channel: Channel, blobs: Iterable[Blob], advance: Advance) -> None:
    for digest, source, offset in blobs:
        send_blob(channel, digest, _counted(source(offset), advance), offset)
    channel.end()


def staged_path(staging: Path, path: str) -> Path:
    return staging / files.digest_of(os.fsencode(path))[:32]


def download(
    agent: AgentClient, job_id: str, paths: Sequence[str], staging: Path, advance: Advance
) -> Iterator[Download]:
    """Fetch outputs into `staging` under hashed names, resuming any part that is already there."""
    hashers, wanted = {}, []
    for path in paths:
        staged = staged_path(staging, path)
        have = staged.stat().st_size if staged.exists() else 0
        hashers[path] = files.hash_of(staged if have else os.devnull)
        wanted.append({"path": path, "offset": have, "prefix_digest": hashers[path].hexdigest()})
    with agent.open_download(job_id, wanted) as channel:
        receiver = FileReceiver(channel)
        for path in paths:
            staged, hasher = staged_path(staging, path), hashers.pop(path)
            message = receiver.next_message()
            if "offset" in message:
                if not message["offset"]:
                    hasher = files.hash_of(os.devnull)
                    staged.unlink(missing_ok=True)
                advance(message["offset"])
                chunks = _counted(tap(receiver.chunks(), hasher.update), advance)
                write_chunks(staged, chunks, append=True, will_sync=True)
                message = receiver.trailer
            entry = from_row(Entry, message["entry"]) if "entry" in message else None
            if entry and entry.content == hasher.hexdigest():
                yield Download(
                    path, staged, entry, message["ctime_ns"], unsettled=message["unsettled"]
                )
            else:
                staged.unlink(missing_ok=True)
                yield Download(
                    path, staged, None, problem=message.get("problem", "it arrived damaged")
                )


def _counted(chunks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    return tap(chunks, lambda chunk: advance(len(chunk)))
