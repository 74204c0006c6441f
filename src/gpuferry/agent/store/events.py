"""Reads the scalars in TensorBoard's event files, by hand, since a host has no protobuf library."""

from __future__ import annotations

import os
import struct
from collections import deque
from contextlib import suppress
from typing import BinaryIO, Iterator, Union

_HEADER = struct.Struct("<QI")  # a record's length, and that length's checksum
_CHECKSUM_BYTES = 4
_MAX_RECORD_BYTES = 2**31
_MAX_SCALAR_RECORD_BYTES = 256 * 1024  # larger records are pictures and graphs

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
_STEP, _SUMMARY, _VALUE = 2, 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_FORMATS = {1: ("<f", 5), 2: ("<d", 6)}  # by dtype: the struct format and the value's field

_Field = Union[int, bytes]


def skip_to_last(file: BinaryIO, count: int) -> None:
    """Move to where the file's last `count` records begin, without reading the earlier ones."""
    starts: deque[int] = deque([file.tell()], maxlen=count + 1)
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        length = min(_HEADER.unpack(header)[0], _MAX_RECORD_BYTES)
        starts.append(file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR))
    file.seek(starts[0])


def records_in(file: BinaryIO) -> Iterator[bytes]:
    """Yield a TensorBoard file's records from its current position, up to an unfinished one."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _HEADER.size <= size:
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        if (end := file.tell() + length + _CHECKSUM_BYTES) > size:
            file.seek(start)
            return
        record = file.read(length) if length <= _MAX_SCALAR_RECORD_BYTES else b""
        file.seek(end)
        yield record


def scalars_in(record: bytes) -> Iterator[tuple[str, int, float]]:
    """Yield the tag, step and value of each scalar in a record. A damaged record has none."""
    with suppress(IndexError, ValueError, struct.error):
        event = dict(_fields(record))
        step = event.get(_STEP, 0)
        for number, content in _fields(_bytes(event.get(_SUMMARY))):
            value = dict(_fields(_bytes(content))) if number == _VALUE else {}
            if isinstance(step, int) and (scalar := _scalar(value)) is not None:
                yield _bytes(value.get(_TAG)).decode(errors="replace"), step, scalar


def _scalar(value: dict[int, _Field]) -> float | None:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", _bytes(value[_SIMPLE_VALUE]))[0])
    tensor = dict(_fields(_bytes(value.get(_TENSOR))))
    dtype = tensor.get(_DTYPE)
    if tensor.get(_SHAPE) or not (isinstance(dtype, int) and dtype in _FORMATS):
        return None
    packing, own_field = _FORMATS[dtype]
    return float(struct.unpack(packing, _bytes(tensor.get(_CONTENT) or tensor.get(own_field)))[0])


def _fields(message: bytes) -> Iterator[tuple[int, _Field]]:
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        if key & 7 == 0:
            number, offset = _varint(message, offset)
            yield key >> 3, number
            continue
        if key & 7 == 2:
            length, offset = _varint(message, offset)
        elif not (length := {1: 8, 5: 4}.get(key & 7, 0)):
            raise ValueError("no such wire type")
        yield key >> 3, message[offset : offset + length]
        offset += length


def _varint(message: bytes, offset: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (message[offset] & 0x7F) << shift
        offset += 1
        if message[offset - 1] < 0x80:
            return number, offset
    raise ValueError("too long for a number")


def _bytes(field: _Field | None) -> bytes:
    return field if isinstance(field, bytes) else b""
