"""Sends and receives files on a channel, from an offset, so that a transfer can be resumed.

Each file is a header message with an `offset`, the bytes from there on, and a trailer message.
Among the bytes, a `copy` message stands for a range of an earlier version that the receiver has.
Callers choose the other fields, and decide where a file lands and when it counts as complete.
"""

from __future__ import annotations

import hashlib
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterable, Iterator

from gpuferry.core.rpc import delta
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_CHUNKS_AHEAD = 8
_WRITEBACK_BYTES = 32 * 1024 * 1024


def send_file(channel: Channel, chunks: Iterable[bytes], offset: int = 0, **header: Any) -> int:
    """Send a header and the chunks, and return the offset reached. The caller sends the trailer."""
    channel.send({**header, "offset": offset})
    for chunk in chunks:
        channel.send_bytes(chunk)
        offset += len(chunk)
    return offset


def resume_file(
    channel: Channel,
    file: BinaryIO,
    size: int,
    offset: int,
    prefix_digest: str,
    basis: delta.Signature | None = None,
    **header: Any,
) -> tuple[int, str]:
    """Like `send_file`, but skip the first `offset` bytes only if they have the receiver's hash.

    Return the offset reached and the hash of everything before it.
    """
    hasher = hashlib.sha256()
    for chunk in read_range(file, 0, offset):
        hasher.update(chunk)
    if offset > size or hasher.hexdigest() != prefix_digest:
        offset, hasher = 0, hashlib.sha256()
    if basis:
        send_file(channel, (), offset, **header)
        delta.send_changes(channel, file.fileno(), offset, size, basis, hasher.update)
        return size, hasher.hexdigest()
    chunks = tap(read_range(file, offset, size), hasher.update)
    return send_file(channel, chunks, offset, **header), hasher.hexdigest()


class FileReceiver:
    """Splits what arrives on a channel into headers, each file's bytes, and trailers."""

    def __init__(self, channel: Channel) -> None:
        self.trailer: Json = {}  # of the last file whose chunks were read
        self._items = iter(channel)

    def __iter__(self) -> Iterator[Json]:
        """Yield each header until the sender ends. Read the file's `chunks` before the next."""
        return map(_as_message, self._items)

    def next_message(self) -> Json:
        return _as_message(next(self._items, None))

    def chunks(self, basis: str | None = None) -> Iterator[bytes]:
        """Yield the bytes that follow a header, some from `basis`, and then set `trailer`."""
        while True:
            if isinstance(item := next(self._items, None), bytes):
                yield item
            elif basis and "copy" in (message := _as_message(item)):
                yield from files.read_chunks(basis, *message["copy"])
            else:
                self.trailer = _as_message(item)
                return


def write_chunks(
    path: Path, chunks: Iterable[bytes], *, append: bool = False, will_sync: bool = False
) -> None:
    """Write without a buffer, so that what has arrived is kept if this process is killed."""
    with open(path, "ab" if append else "wb", buffering=0) as file:
        for chunk in chunks:
            files.write_all(file.fileno(), chunk)
            if will_sync and file.tell() % _WRITEBACK_BYTES < len(chunk):
                files.start_writeback(file.fileno())


def read_range(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    file.seek(start)
    while start < stop and (chunk := file.read(min(files.CHUNK_BYTES, stop - start))):
        start += len(chunk)
        yield chunk


def tap(chunks: Iterable[bytes], observe: Callable[[bytes], object]) -> Iterator[bytes]:
    """Yield the chunks, and show each to `observe` once it has been consumed."""
    for chunk in chunks:
        yield chunk
        observe(chunk)


def _as_message(item: Json | bytes | None) -> Json:
    if not isinstance(item, dict):
        raise FerryError("a file transfer broke off")
    return item


def hashed(chunks: Iterable[bytes], hasher: hashlib._Hash) -> Iterator[bytes]:
    """Yield the chunks. After the first few, a thread hashes each while the caller writes it."""
    rest = iter(chunks)
    yield from tap(islice(rest, _CHUNKS_AHEAD), hasher.update)
    if (first := next(rest, None)) is None:
        return
    from queue import Queue  # late, since most files are small

    unhashed: Queue[bytes | None] = Queue(_CHUNKS_AHEAD)

    def hash_all() -> None:
        while (chunk := unhashed.get()) is not None:
            hasher.update(chunk)

    thread = threads.in_background(hash_all)
    try:
        yield from tap(chain([first], rest), unhashed.put)
    finally:
        unhashed.put(None)
        thread.join()
