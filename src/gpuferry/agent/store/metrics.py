"""The figures that a job has written down, in `metrics.json` or a Keras CSV log."""

from __future__ import annotations

import csv
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

from gpuferry.agent.store import outputs
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree

_MAX_BYTES = 20 * 10**6
_LOG_SUFFIXES = (".csv", ".tsv", ".log")


def read(job: Job) -> dict[str, float | None]:
    """By name, the last value of each. Only from files that the job made or changed."""
    written = [
        job.task.locate(path)
        for path, entry in outputs.find(job, BlobStore(job.root)).items()
        if entry.kind == tree.FILE and entry.size <= _MAX_BYTES
    ]
    found: dict[str, float | None] = {}
    # The nearest to the top comes last, and so counts; and JSON after CSV.
    for path in sorted(written, key=lambda path: (path.suffix == ".json", -len(path.parts))):
        with suppress(OSError, ValueError, csv.Error, RecursionError):
            if path.name == "metrics.json":
                found.update(_from_json(path))
            elif path.suffix in _LOG_SUFFIXES:
                for row in rows_of_log(path):
                    found.update(row)
    return found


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
    return {key: figure for part in parts for key, figure in part.items()}


def may_be_log(path: str, size: int) -> bool:
    return path.endswith(_LOG_SUFFIXES) and size <= _MAX_BYTES


def rows_of_log(path: Path) -> Iterator[dict[str, float | None]]:
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(64 * 1024)
        if not header.startswith("epoch"):
            return
        file.seek(0)
        rows = csv.DictReader(file, delimiter=max(",;\t", key=header.count))
        yield from (_flatten(row, "") for row in rows if None not in (*row, *row.values()))


def _number(name: str, value: Any) -> dict[str, float | None]:
    """None for a run that has diverged; nothing for what is no figure, such as Keras's `NA`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return {}
    return {name: number if math.isfinite(number) else None}
