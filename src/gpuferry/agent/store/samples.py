"""What a job has used over its run, in the same space however long that is."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, NamedTuple, Optional, Sequence

from gpuferry.agent.store.attempts import Task
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

MOST_SPANS = 120
_FIRST_STEP_S = 2.0
_SKETCH_POINTS = 30


class Sample(NamedTuple):
    """None where it has no GPU, or the driver does not say."""

    gpu_percent: float | None = None  # the mean of its GPUs
    gpu_memory_mib: float | None = None  # on the fullest
    cpu_percent: float | None = None  # of one processor
    ram_mib: float | None = None
    busy_gpus: float | None = None

    @classmethod
    def of_all(cls, parts: Sequence[Sample]) -> Sample:
        """Of several tasks together."""
        ways: list[Callable[[Any], float]] = [lambda xs: sum(xs) / len(xs), max, sum, sum, sum]
        columns = ([part[n] for part in parts if part[n] is not None] for n in range(len(ways)))
        return cls(*(way(column) if column else None for way, column in zip(ways, columns)))


Span = Sequence[Optional[float]]  # its length in seconds, and then the means of a sample's figures


class ResourceHistory:
    """When it is full, each two spans become one. Peaks are kept apart."""

    def __init__(self, task: Task) -> None:
        self._path = task.path / "usage.json"
        record: Json = {}
        with suppress(OSError, FerryError):  # no figure is worth a job, or its report
            record = records.read(self._path) or {}
        self.step_s: float = record.get("step_s", _FIRST_STEP_S)
        self.spans: list[Span] = record.get("spans", [])
        self.peaks = records.from_row(Sample, record.get("peaks", ()))
        self.latest = records.from_row(Sample, record.get("latest", ()))

    def add(self, sample: Sample, seconds: float) -> None:
        span: Span = [seconds, *sample]
        is_open = self.spans and (self.spans[-1][0] or 0) + seconds / 2 < self.step_s
        self.spans.append(_joined([self.spans.pop(), span] if is_open else [span]))
        if len(self.spans) > MOST_SPANS:
            self.spans, self.step_s = _in_groups(self.spans, 2), self.step_s * 2
        known = ([x for x in pair if x is not None] for pair in zip(self.peaks, sample))
        self.peaks = Sample(*(round(max(pair), 1) if pair else None for pair in known))
        self.latest = sample
        with suppress(OSError):  # a full disk must not stop the training
            parts = {"spans": self.spans, "peaks": self.peaks, "latest": sample}
            records.write(self._path, {"step_s": self.step_s, **parts})

    def summary(self, points: int = _SKETCH_POINTS) -> Json | None:
        """For each figure its peak, its mean, and its course in up to so many even points."""
        if not self.spans:
            return None
        seconds, *means = _joined(self.spans)
        sketch = _in_groups(self.spans, -(-len(self.spans) // points))
        figures = {
            name: peak is not None and {"peak": peak, "mean": mean, "course": course}
            for name, peak, mean, course in zip(
                Sample._fields, self.peaks, means, list(zip(*sketch))[1:]
            )
        }
        return {"seconds": seconds, **{name: figure or None for name, figure in figures.items()}}


def _in_groups(spans: Sequence[Span], size: int) -> list[Span]:
    return [_joined(spans[first : first + size]) for first in range(0, len(spans), size)]


def _joined(spans: Sequence[Span]) -> Span:
    lengths, *columns = zip(*spans)
    joined: list[float | None] = [round(sum(lengths), 2)]
    for column in columns:
        known = [(value, length) for value, length in zip(column, lengths) if value is not None]
        total_s = sum(length for _, length in known)
        joined.append(
            round(sum(v * length for v, length in known) / total_s, 1) if total_s else None
        )
    return joined
