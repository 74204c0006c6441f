"""The scalars in a TensorBoard event file. A host has no protobuf to read it with."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from typing import BinaryIO, Iterator, Union

_HEADER = struct.Struct("<QI")  # a record's length, and that length's checksum
_CHECKSUM_BYTES = 4
_LARGEST_OF_SCALARS = 256 * 1024  # larger records are pictures and graphs

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
_STEP, _SUMMARY, _VALUE = 2, 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_FORMATS = {1: ("<f", 5), 2: ("<d", 6)}  # by dtype: how it is packed, and its own field

_Field = Union[int, bytes]


def records_in(file: BinaryIO) -> Iterator[bytes]:
    """From where the file is, up to a record that is unfinished."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _HEADER.size <= size:
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        if (end := file.tell() + length + _CHECKSUM_BYTES) > size:
            file.seek(start)
            return
        record = file.read(length) if length <= _LARGEST_OF_SCALARS else b""
        file.seek(end)
        yield record


def scalars_in(record: bytes) -> Iterator[tuple[str, int, float]]:
    """Each one's tag, step and value. A damaged record has none."""
    with suppress(IndexError, ValueError, struct.error):
        event = dict(_fields(record))
        step = event.get(_STEP, 0)
        for number, content in _fields(_bytes(event.get(_SUMMARY))):
            value = dict(_fields(_bytes(content))) if number == _VALUE else {}
            if isinstance(step, int) and (figure := _figure(value)) is not None:
                yield _bytes(value.get(_TAG)).decode(errors="replace"), step, figure


def _figure(value: dict[int, _Field]) -> float | None:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", _bytes(value[_SIMPLE_VALUE]))[0])
    tensor = dict(_fields(_bytes(value.get(_TENSOR))))
    dtype = tensor.get(_DTYPE)
    if tensor.get(_SHAPE) or not (isinstance(dtype, int) and dtype in _FORMATS):
        return None
    packing, own_field = _FORMATS[dtype]
    return float(struct.unpack(packing, _bytes(tensor.get(_CONTENT) or tensor.get(own_field)))[0])


def _fields(message: bytes) -> Iterator[tuple[int, _Field]]:
    place = 0
    while place < len(message):
        key, place = _varint(message, place)
        if key & 7 == 0:
            number, place = _varint(message, place)
            yield key >> 3, number
            continue
        if key & 7 == 2:
            length, place = _varint(message, place)
        elif not (length := {1: 8, 5: 4}.get(key & 7, 0)):
            raise ValueError("no such wire type")
        yield key >> 3, message[place : place + length]
        place += length


def _varint(message: bytes, place: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (message[place] & 0x7F) << shift
        place += 1
        if message[place - 1] < 0x80:
            return number, place
    raise ValueError("too long for a number")


def _bytes(field: _Field | None) -> bytes:
    return field if isinstance(field, bytes) else b""
