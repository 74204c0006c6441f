"""Reads a job's learning curves for `ferry ui` from logs and event files, at a bounded size."""

from __future__ import annotations

import csv
import math
import threading
import time
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Iterator, Optional, Tuple

from gpuferry.agent.store import metrics
from gpuferry.agent.store.events import records_in, scalars_in
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system.records import Json

MOST_STRETCHES = 200
_MAX_CURVES = 60
_READING_S = 1  # the time that one call may read for; later calls finish a long file

_Point = Tuple[float, Optional[float]]  # a step and its value, or None if that is not finite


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
        for path in sorted(paths):  # a file's name has the time at which it was begun
            with suppress(OSError), open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                for record in records_in(file):
                    self._offsets[path] = file.tell()
                    for tag, step, value in scalars_in(record):
                        has_room = tag in self.curves or len(self.curves) < _MAX_CURVES
                        if has_room and not metrics.is_second_copy(tag):
                            self.curves.setdefault(tag, _Points()).add(step, value)
                    if time.monotonic() > deadline:
                        return


_runs: dict[Path, _Run] = {}
_reading = threading.Lock()


def learning_curves(job: Job) -> Json:
    """Return `curves`, and whether they are whole yet. Repeat the call until they are.

    A curve has its `points` along an `axis`. Training and validation have one `name`, and differ
    in `run`. `metric` is the name by which trials are ranked.
    """
    locate, written = job.task.locate, metrics.logs_of(job)
    logs = [path for path in written if path.endswith(metrics.TABLE_SUFFIXES)]
    curves = [curve for path in logs for curve in _curves_of_log(locate(path), path)]
    folders: dict[str, list[Path]] = {}
    for path in [path for path in written if metrics.is_event_file(path)]:
        folders.setdefault(str(Path(path).parent), []).append(locate(path))
    with _reading:
        deadline = time.monotonic() + _READING_S
        for name, paths in folders.items():
            run = _runs.setdefault(paths[0].parent, _Run())
            run.catch_up(paths, deadline)
            curves += [_curve_of_tag(tag, name, points) for tag, points in run.curves.items()]
    return {"curves": curves[:_MAX_CURVES], "is_whole": time.monotonic() < deadline}


def _curves_of_log(file: Path, path: str) -> Iterator[Json]:
    columns: dict[str, _Points] = {}
    axis = None
    with suppress(OSError, csv.Error):
        for row in metrics.rows_of_table(file):
            axis = axis or next((name for name in metrics.STEP_COLUMNS if name in row), None)
            for name, value in row.items() if axis in row else ():
                if name not in metrics.STEP_COLUMNS:
                    columns.setdefault(name, _Points()).add(row[str(axis)], value)
    for metric, points in columns.items():
        is_validation = metric.startswith("val_")
        run = f"{path}, {'validation' if is_validation else 'training'}"
        name = metric[len("val_") :] if is_validation else metric
        yield _curve(name, run, metric, str(axis), points)


def _curve_of_tag(tag: str, run: str, points: _Points) -> Json:
    metric = metrics.name_of_tag(tag, Path(run).name)
    return _curve(tag, run, metric, "epoch" if tag.startswith("epoch_") else "step", points)


def _curve(name: str, run: str, metric: str, axis: str, points: _Points) -> Json:
    return {"name": name, "run": run, "metric": metric, "axis": axis, "points": points.listed()}
