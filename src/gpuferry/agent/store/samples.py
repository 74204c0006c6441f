"""Measures a job's use of GPUs, CPUs and memory, and stores it in constant space."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, Callable, Collection, NamedTuple, Optional, Sequence

from gpuferry.agent.store.attempts import Task
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json

MOST_SPANS = 120
_FIRST_STEP_S = 2.0
_SUMMARY_POINTS = 30
_FIRST_SAMPLE_AFTER_S = 1
_LONGEST_INTERVAL_S = 10


class Sample(NamedTuple):
    """One measurement. A value is None if the job has no GPU or the driver does not report it."""

    gpu_percent: float | None = None  # the mean over the job's GPUs
    gpu_memory_mib: float | None = None  # on the fullest GPU
    cpu_percent: float | None = None  # of one processor
    ram_mib: float | None = None
    busy_gpus: float | None = None

    @classmethod
    def of_all(cls, parts: Sequence[Sample]) -> Sample:
        """Combine the samples of several tasks."""
        reducers: list[Callable[[Any], float]] = [lambda xs: sum(xs) / len(xs), max, sum, sum, sum]
        columns = ([part[n] for part in parts if part[n] is not None] for n in range(len(reducers)))
        return cls(*(f(column) if column else None for f, column in zip(reducers, columns)))


Span = Sequence[Optional[float]]  # its length in seconds, and then the mean of each measure


class ResourceHistory:
    """A task's samples, averaged over spans of time that merge in pairs as the run grows.

    Peaks are kept separately, so averaging does not lose them.
    """

    def __init__(self, task: Task) -> None:
        self._path = task.path / "usage.json"
        record: Json = {}
        with suppress(OSError, FerryError):  # a bad file must not fail the job or its report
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

    def summary(self, points: int = _SUMMARY_POINTS) -> Json | None:
        """Return each measure's peak, its mean, and its course in up to `points` even steps."""
        if not self.spans:
            return None
        seconds, *means = _joined(self.spans)
        groups = _in_groups(self.spans, -(-len(self.spans) // points))
        _, *courses = zip(*groups)
        measures = {
            name: None if peak is None else {"peak": peak, "mean": mean, "course": course}
            for name, peak, mean, course in zip(Sample._fields, self.peaks, means, courses)
        }
        return {"seconds": seconds, **measures}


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


class Sampler:
    def __init__(self, task: Task) -> None:
        self._series = ResourceHistory(task)
        self._taken_at = time.monotonic()
        self._due = self._taken_at + _FIRST_SAMPLE_AFTER_S

    def take_if_due(self, measure: Callable[[], Sample]) -> None:
        if (now := time.monotonic()) >= self._due:
            with suppress(Exception):  # no error in sampling may end the job
                self._series.add(measure(), now - self._taken_at)
            self._taken_at = now
            self._due = now + min(self._series.step_s, _LONGEST_INTERVAL_S)


class Meter:
    """Measures processes of one machine, which began at `since` by the monotonic clock."""

    def __init__(self, since: float, *, shares_gpus: bool) -> None:
        self._shares_gpus = shares_gpus
        self._read_at, self._processor_s = since, 0.0

    def read(self, processes: Collection[Process], gpus: Sequence[Gpu]) -> Sample:
        now, used_s = time.monotonic(), sum(process.processor_s for process in processes)
        share = max(used_s - self._processor_s, 0) / (now - self._read_at)
        self._read_at, self._processor_s = now, used_s
        pids = {process.pid for process in processes}
        own = Sample(cpu_percent=100 * share, ram_mib=sum(p.resident_mib for p in processes))
        return Sample.of_all([own, *(self._of_gpu(gpu, pids) for gpu in gpus)])

    def _of_gpu(self, gpu: Gpu, pids: Collection[int]) -> Sample:
        """Measure the job's use of one GPU.

        In a container the driver names no process, so an unshared GPU's used memory stands in.
        """
        own_mib = sum(process.memory_mib or 0 for process in gpu.processes if process.pid in pids)
        memory_mib = own_mib or (None if self._shares_gpus else gpu.memory_used_mib)
        busy = None if gpu.load_percent is None else int(gpu.load_percent > 0)
        return Sample(gpu.load_percent, memory_mib, busy_gpus=busy)
