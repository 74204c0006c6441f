"""Sends only the blocks of a large file that the receiver's earlier version, the basis, lacks.

A rolling checksum would be too slow in Python. So a block is looked for in two places: as far from
the start as it was, and as far from the end. That finds everything that an edit in place, an
append, or one insertion or deletion has left alone.

The checksums are quick rather than strong. The receiver verifies the whole file's hash, and asks
for it again without a basis if that is wrong.
"""

from __future__ import annotations

import os
import zlib
from typing import Callable, Iterator, NamedTuple, Sequence

from gpuferry.core.rpc.protocol import Channel

LARGE_BYTES = 4 * 1024 * 1024  # a smaller file is sent whole
_LEAST_BLOCK_BYTES = 128 * 1024
_MOST_BLOCKS = 8192
_HEAD_BYTES = 4  # a block's first bytes reveal most changes without hashing the block
_LONGEST_COPY_BYTES = 4 * 1024 * 1024  # so that the receiver copies while the sender compares


class Signature(NamedTuple):
    """The checksums of a basis's blocks."""

    size: int
    block_bytes: int
    sums: Sequence[str]


def signature_of(path: str) -> Signature:
    with open(path, "rb") as basis:
        size = os.fstat(basis.fileno()).st_size
        block_bytes = max(_LEAST_BLOCK_BYTES, size // _MOST_BLOCKS)
        sums = [_checksum(basis.read(block_bytes)) for _ in range(0, size, block_bytes)]
    return Signature(size, block_bytes, sums)


def send_changes(
    channel: Channel,
    descriptor: int,
    start: int,
    stop: int,
    basis: Signature,
    observe: Callable[[bytes], object],
) -> None:
    """Send a range of the file as new bytes and `copy` messages. `observe` sees every byte."""
    copy_start = copy_stop = 0
    for piece, offset in _pieces(descriptor, start, stop, basis):
        observe(piece)
        if offset != copy_stop or copy_stop - copy_start >= _LONGEST_COPY_BYTES:
            _send_copy(channel, copy_start, copy_stop)
            copy_start = copy_stop = offset or 0
        if offset is None:
            channel.send_bytes(piece)
        else:
            copy_stop += len(piece)
    _send_copy(channel, copy_start, copy_stop)


def _send_copy(channel: Channel, start: int, stop: int) -> None:
    if start < stop:
        channel.send({"copy": [start, stop]})


def _pieces(
    descriptor: int, position: int, size: int, basis: Signature
) -> Iterator[tuple[bytes, int | None]]:
    """Yield the file in pieces, each with its offset in the basis, or None if it is new."""
    shifts = sorted({0, size - basis.size}, key=abs)
    while position < size:
        for shift in shifts:
            if piece := _matching_block(descriptor, position, position - shift, size, basis):
                yield piece, position - shift
                break
        else:
            to_boundary = min(
                basis.block_bytes - (position - shift) % basis.block_bytes for shift in shifts
            )
            if not (piece := os.pread(descriptor, min(to_boundary, size - position), position)):
                return  # the file has shrunk, which its hash will show
            yield piece, None
        position += len(piece)


def _matching_block(
    descriptor: int, position: int, offset: int, size: int, basis: Signature
) -> bytes | None:
    """Return the bytes at `position` if a block of the basis begins at `offset` and equals them."""
    number, misalignment = divmod(offset, basis.block_bytes)
    length = min(basis.block_bytes, basis.size - offset)
    if misalignment or not 0 <= number < len(basis.sums) or position + length > size:
        return None
    head = os.pread(descriptor, min(_HEAD_BYTES, length), position)
    if not basis.sums[number].startswith(head.hex()):
        return None
    block = os.pread(descriptor, length, position)
    return block if _checksum(block) == basis.sums[number] else None


def _checksum(block: bytes) -> str:
    return f"{block[:_HEAD_BYTES].hex()}{zlib.crc32(block):08x}"
