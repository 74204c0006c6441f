"""Reads the metrics that a job has logged: in JSON, in tables, or for TensorBoard."""

from __future__ import annotations

import csv
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Sequence

from gpuferry.agent.store import events, outputs
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree

TABLE_SUFFIXES = (".csv", ".tsv", ".log")
# Besides `metrics.json`, these are what Hugging Face's Trainer writes.
_JSON_NAME = re.compile(
    r"(^|/)(metrics\.jsonl?|trainer_state\.json|(all|eval|test)_results\.json)$"
)
STEP_COLUMNS = ("epoch", "epochs", "step", "global_step", "iteration")
_MAX_BYTES = 20 * 10**6
_MAX_FILES = 200
_MAX_EVENTS = 50_000  # only this many are read, from the end of each file

SeriesByName = Dict[str, List[Optional[float]]]  # None for what is not finite


def logs_of(job: Job) -> list[str]:
    """Return the files that the job has made or changed, and that may hold metrics."""
    found = [
        path
        for path, entry in outputs.find(job, BlobStore(job.root)).items()
        if entry.kind == tree.FILE
        and (
            is_event_file(path)
            or (
                entry.size <= _MAX_BYTES
                and (path.endswith(TABLE_SUFFIXES) or _JSON_NAME.search(path))
            )
        )
    ]
    return sorted(found, key=lambda path: path.count("/"))[:_MAX_FILES]


def is_event_file(path: str) -> bool:
    return ".tfevents." in path


def final_values(job: Job) -> dict[str, float | None]:
    """Return the last value of each metric. A shallow file overrides a deep one of its kind."""
    return {
        name: values[-1]
        for series in _each_source(job, logs_of(job))
        for name, values in series.items()
    }


def longest_series(job: Job, logs: Sequence[str]) -> SeriesByName:
    """Return each metric's values in order, from the source that has the most of them."""
    found: SeriesByName = {}
    for series in _each_source(job, logs):
        found.update({n: v for n, v in series.items() if len(v) >= len(found.get(n, ()))})
    return found


def _each_source(job: Job, logs: Sequence[str]) -> Iterator[SeriesByName]:
    """Yield TensorBoard's runs, then tables, then JSON, each kind from deep to shallow."""

    def order(path: str) -> tuple[object, ...]:
        numbered = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]
        return ".json" in path, -path.count("/"), numbered  # checkpoint-900, then checkpoint-1000

    runs: dict[str, list[Path]] = {}
    for path in sorted(filter(is_event_file, logs), key=order):
        runs.setdefault(path.rpartition("/")[0], []).append(job.task.locate(path))
    yield from (_from_events(folder.rpartition("/")[2], files) for folder, files in runs.items())
    for path in sorted((path for path in logs if not is_event_file(path)), key=order):
        series: SeriesByName = {}
        file = job.task.locate(path)
        with suppress(OSError, ValueError, csv.Error, RecursionError):
            is_table = path.endswith(TABLE_SUFFIXES)
            _collect(list(rows_of_table(file)) if is_table else _json_in(file), "", series)
        yield series


def _from_events(run: str, files: Sequence[Path]) -> SeriesByName:
    by_step: dict[str, dict[int, float]] = {}  # so that what a resumed job repeats counts once
    for path in files:
        with suppress(OSError), open(path, "rb") as file:
            events.skip_to_last(file, _MAX_EVENTS)
            for record in events.records_in(file):
                for tag, step, value in events.scalars_in(record):
                    if not is_second_copy(tag):
                        by_step.setdefault(name_of_tag(tag, run), {})[step] = value
    return {
        name: [_finite(values[step]) for step in sorted(values)] for name, values in by_step.items()
    }


def is_second_copy(tag: str) -> bool:
    """Say whether the scalar is one that Keras writes twice, by epoch and by iteration."""
    return tag.endswith("_vs_iterations")


def name_of_tag(tag: str, run: str) -> str:
    """Return a scalar's metric name: Keras's own name for its callback's tags, else the tag.

    Other tags of a validation or test run get the run's name as a prefix.
    """
    if run in ("train", "validation") and tag.startswith("epoch_"):
        return ("val_" if run == "validation" else "") + tag[len("epoch_") :]
    return f"{run}/{tag}" if run in ("val", "valid", "validation", "eval", "test") else tag


def _json_in(path: Path) -> Any:
    content = path.read_bytes()
    try:
        whole = json.loads(content)
    except ValueError:  # JSON lines, which the job appends to as it trains
        lines = []
        for line in content.splitlines():
            with suppress(ValueError):  # a killed job can leave half a line
                lines.append(json.loads(line))
        return [line for line in lines if isinstance(line, dict)]
    return whole.get("log_history", whole) if isinstance(whole, dict) else whole


def _collect(value: Any, name: str, series: SeriesByName) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _collect(item, f"{name}.{key}" if name else key, series)
    elif isinstance(value, list):
        for item in value:
            _collect(item, name, series)
    else:
        with suppress(TypeError, ValueError, OverflowError):  # text, such as Keras's `NA`
            number = _finite(float(value))
            series.setdefault(name, []).append(number)


def rows_of_table(path: Path) -> Iterator[dict[str, float]]:
    """Yield the numbers in each row of a log, which is a table with a column of epochs or steps."""
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        delimiter = max(",;\t", key=file.readline(64 * 1024).count)
        file.seek(0)
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        names = [name.strip() for name in next(rows, ())]
        names = [name.lower() if name.lower() in STEP_COLUMNS else name for name in names]
        for cells in () if set(names).isdisjoint(STEP_COLUMNS) else rows:
            numbers = {}
            for name, cell in zip(names, cells) if len(cells) == len(names) else ():
                with suppress(ValueError):
                    numbers[name] = float(cell)
            yield numbers


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
