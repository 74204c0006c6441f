"""Versioned JSON files that are never seen half written, also on NFS."""

from __future__ import annotations

import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Dict, Iterator, NamedTuple, Sequence, TypeVar

from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import NewerFormat

Json = Dict[str, Any]

VERSION = 1

_Fields = TypeVar("_Fields", bound=NamedTuple)


def read(path: Path) -> Json | None:
    """Return the record at `path`, or None if it is missing or a power cut left it unreadable."""
    try:
        record = json.loads(files.again_if_stale(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(record, dict):
        return None
    if record.pop("version", VERSION) != VERSION:
        raise NewerFormat(path)
    return record


def read_cache(path: Path) -> Json:
    """Read a cache record. Return {} if it is missing or from a later release."""
    with suppress(NewerFormat):
        return read(path) or {}
    return {}


def write(path: Path, record: Json, *, mode: int = 0o600, durable: bool = False) -> None:
    with _temporary_record(path, record, mode, durable) as temporary:
        os.replace(temporary, path)


def create(path: Path, record: Json) -> bool:
    """Write `path` unless it exists. Of many who try, on any host, exactly one gets True."""
    with _temporary_record(path, record, 0o600, durable=False) as temporary:
        # NFS can report failure for a link that it made; the link count tells the truth.
        with suppress(FileExistsError):
            os.link(temporary, path)
            return True
        return temporary.stat().st_nlink == 2


@contextmanager
def _temporary_record(path: Path, record: Json, mode: int, durable: bool) -> Iterator[Path]:
    temporary = tempfiles.name_for(path)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(json.dumps({"version": VERSION, **record}).encode())
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def to_json(value: Any) -> Any:
    """Convert named tuples to dictionaries, at any depth."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    return value


def from_json(kind: type[_Fields], record: Json) -> _Fields:
    """Build one named tuple from a dictionary, ignoring fields that a later release added."""
    make: Any = kind
    fields: _Fields = make(**{key: record[key] for key in kind._fields if key in record})
    return fields


def from_row(kind: type[_Fields], row: Sequence[Any]) -> _Fields:
    """Build one named tuple from a list, the form in which small, numerous tuples are stored."""
    make: Any = kind
    fields: _Fields = make(*row[: len(kind._fields)])
    return fields
