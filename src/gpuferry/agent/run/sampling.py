"""Measuring a running attempt, every few seconds."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Callable, Collection, Sequence

from gpuferry.agent.store.attempts import Task
from gpuferry.agent.store.samples import ResourceHistory, Sample
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system.processes import Process

_FIRST_AFTER_S = 1
_LONGEST_INTERVAL_S = 10


class Sampler:
    def __init__(self, task: Task) -> None:
        self._series = ResourceHistory(task)
        self._taken_at = time.monotonic()
        self._due = self._taken_at + _FIRST_AFTER_S

    def take_if_due(self, measure: Callable[[], Sample]) -> None:
        if (now := time.monotonic()) >= self._due:
            with suppress(Exception):  # whatever it is, the job matters more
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
        """Measure one GPU. In a container the driver names no process, so its total stands in."""
        own_mib = sum(process.memory_mib or 0 for process in gpu.processes if process.pid in pids)
        memory_mib = own_mib or (None if self._shares_gpus else gpu.memory_used_mib)
        busy = None if gpu.load_percent is None else int(gpu.load_percent > 0)
        return Sample(gpu.load_percent, memory_mib, busy_gpus=busy)
