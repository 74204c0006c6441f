"""Reading a job's metrics and curves from `metrics.json`, CSV logs and TensorBoard files."""

from __future__ import annotations

import csv
import json
import math
import os
import struct
import threading
import time
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, Iterator, Optional, Tuple, Union

from gpuferry.agent.store import outputs
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.system.records import Json

_MAX_BYTES = 20 * 10**6
_LOG_SUFFIXES = (".csv", ".tsv", ".log")
MOST_STRETCHES = 200
_MAX_CURVES = 60
_MAX_FILES = 200
_READING_S = 1  # for each call; a long file is finished in later ones


_Point = Tuple[float, Optional[float]]  # None for what is not finite

# TensorBoard's event files are read by hand, since a host has no protobuf library.
_HEADER = struct.Struct("<QI")  # a record's length, and that length's checksum
_CHECKSUM_BYTES = 4
_MAX_SCALAR_RECORD_BYTES = 256 * 1024  # larger records are pictures and graphs

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
_STEP, _SUMMARY, _VALUE = 2, 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_FORMATS = {1: ("<f", 5), 2: ("<d", 6)}  # by dtype: how it is packed, and its own field

_Field = Union[int, bytes]


def final_values(job: Job) -> dict[str, float | None]:
    """Return the last value of each metric, from the files that the job made or changed."""
    written = [job.task.locate(path) for path, size in _written(job).items() if size <= _MAX_BYTES]
    found: dict[str, float | None] = {}
    # Later files win: JSON comes after CSV, and shallow files after deep ones.
    for path in sorted(written, key=lambda path: (path.suffix == ".json", -len(path.parts))):
        with suppress(OSError, ValueError, csv.Error, RecursionError):
            if path.name == "metrics.json":
                found.update(_from_json(path))
            elif path.suffix in _LOG_SUFFIXES:
                for row in _rows_of_log(path):
                    found.update(row)
    return found


def _written(job: Job) -> dict[str, int]:
    """Return the size of each file that the job made or changed."""
    found = outputs.find(job, BlobStore(job.root))
    return {path: entry.size for path, entry in found.items() if entry.kind == tree.FILE}


def _from_json(path: Path) -> dict[str, float | None]:
    content = path.read_bytes()
    try:
        return _flatten(json.loads(content), "")
    except ValueError:  # one record a line, added to as it trains
        lines = []
        for line in content.splitlines():
            with suppress(ValueError):  # a job that is killed leaves half of one
                lines.append(json.loads(line))
        return _flatten([line for line in lines if isinstance(line, dict)], "")


def _flatten(value: Any, name: str) -> dict[str, float | None]:
    if isinstance(value, dict):
        parts = [_flatten(item, f"{name}.{key}" if name else key) for key, item in value.items()]
    elif isinstance(value, list):
        parts = [_flatten(item, name) for item in value]
    else:
        parts = [_number(name, value)]
    return {key: number for part in parts for key, number in part.items()}


def _rows_of_log(path: Path) -> Iterator[dict[str, float | None]]:
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(64 * 1024)
        if not header.startswith("epoch"):
            return
        file.seek(0)
        rows = csv.DictReader(file, delimiter=max(",;\t", key=header.count))
        yield from (_flatten(row, "") for row in rows if None not in (*row, *row.values()))


def _number(name: str, value: Any) -> dict[str, float | None]:
    """Return a metric: None if it has diverged, and nothing for text such as Keras's `NA`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return {}
    return {name: number if math.isfinite(number) else None}


class _Points:
    """A curve of bounded size. It keeps the extremes of each stretch, so that no spike is lost."""

    def __init__(self) -> None:
        self._stretches: list[list[_Point]] = []
        self._last: list[_Point] = []
        self._count, self._length = 0, 1

    def add(self, step: float, value: float | None) -> None:
        while self._stretches and self._stretches[-1][-1][0] >= step:
            self._stretches.pop()  # the job resumed from an earlier checkpoint
        self._last = [(step, value if value is not None and math.isfinite(value) else None)]
        is_open = self._stretches and self._count % self._length
        self._stretches.append(
            _extremes(self._stretches.pop() + self._last) if is_open else self._last
        )
        self._count += 1
        if len(self._stretches) > MOST_STRETCHES:
            pairs = (self._stretches[n : n + 2] for n in range(0, len(self._stretches), 2))
            self._stretches = [_extremes(list(chain(*pair))) for pair in pairs]
            self._length *= 2

    def listed(self) -> list[_Point]:
        return list(dict.fromkeys(chain(*self._stretches, self._last)))


def _extremes(points: list[_Point]) -> list[_Point]:
    finite = sorted((point for point in points if point[1] is not None), key=itemgetter(1))
    diverged = [point for point in points if point[1] is None]
    return sorted({*finite[:1], *finite[-1:], *diverged[:1]}, key=itemgetter(0))


class _Run:
    """A folder of event files. Each call reads on from where the last one stopped."""

    def __init__(self) -> None:
        self.curves: dict[str, _Points] = {}
        self._offsets: dict[Path, int] = {}

    def catch_up(self, paths: list[Path], deadline: float) -> None:
        for path in sorted(paths):  # their names have the time at which each was begun
            with suppress(OSError), open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                for record in records_in(file):
                    self._offsets[path] = file.tell()
                    for tag, step, value in scalars_in(record):
                        if tag in self.curves or len(self.curves) < _MAX_CURVES:
                            self.curves.setdefault(tag, _Points()).add(step, value)
                    if time.monotonic() > deadline:
                        return


_runs: dict[Path, _Run] = {}
_reading = threading.Lock()


def learning_curves(job: Job) -> Json:
    """Return `curves`, each with `name`, `run`, `axis` and `points`. Repeat until `is_whole`."""
    locate, written = job.task.locate, _written(job)
    logs = [p for p, size in written.items() if p.endswith(_LOG_SUFFIXES) and size <= _MAX_BYTES]
    curves = [curve for path in logs[:_MAX_FILES] for curve in _curves_of_log(locate(path), path)]
    folders: dict[str, list[Path]] = {}
    for path in [path for path in written if ".tfevents." in path][:_MAX_FILES]:
        folders.setdefault(str(Path(path).parent), []).append(locate(path))
    with _reading:
        deadline = time.monotonic() + _READING_S
        for name, paths in folders.items():
            run = _runs.setdefault(paths[0].parent, _Run())
            run.catch_up(paths, deadline)
            curves += [_curve(tag, name, "step", points) for tag, points in run.curves.items()]
    return {"curves": curves[:_MAX_CURVES], "is_whole": time.monotonic() < deadline}


def _curves_of_log(file: Path, path: str) -> Iterator[Json]:
    columns: dict[str, _Points] = {}
    with suppress(OSError, csv.Error):
        for row in _rows_of_log(file):
            if (epoch := row.pop("epoch", None)) is not None:
                for name, value in row.items():
                    columns.setdefault(name, _Points()).add(epoch, value)
    for name, points in columns.items():
        is_validation = name.startswith("val_")
        run = f"{path}, {'validation' if is_validation else 'training'}"
        yield _curve(name[4:] if is_validation else name, run, "epoch", points)


def _curve(name: str, run: str, axis: str, points: _Points) -> Json:
    return {"name": name, "run": run, "axis": axis, "points": points.listed()}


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
