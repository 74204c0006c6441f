"""Noticing when a job uses a GPU that it has not leased, or never uses those that it has."""

from __future__ import annotations

import time
from typing import Collection, Sequence

from gpuferry.agent.gpus.reading import Reading
from gpuferry.core.model.gpu import UNLISTED_MIG, Gpu, Report
from gpuferry.core.system.waiting import duration_s

# Jobs pick their GPUs as they start, so the checks are frequent at first and then thin out.
_FIRST_INTERVAL_S = duration_s("gpu-poll", 2)
_LONGEST_INTERVAL_S = 30.0
_READINGS_THAT_COUNT = 2


class GpuWatch:
    def __init__(self, leased: Sequence[str]) -> None:
        self.latest: list[Gpu] = []  # the leased GPUs, as last read
        self._leased = leased
        self._reading: Reading | None = None
        self._interval_s = _FIRST_INTERVAL_S
        self._due = time.monotonic() + self._interval_s
        self._needed = True
        self._readings = 0
        self._was_busy = False

    @property
    def was_always_idle(self) -> bool:
        return self._readings >= _READINGS_THAT_COUNT and not self._was_busy and bool(self._leased)

    def unleased_gpu_in_use(self, pids: Collection[int]) -> Gpu | None:
        """Return a GPU outside the lease on which one of `pids` computes. This never blocks."""
        if not self._needed or time.monotonic() < self._due:
            return None
        try:
            self._reading = self._reading or Reading()
            report = self._reading.poll()
        except OSError as error:  # the job may have taken every process that it is allowed
            report = Report(fault=str(error))
        if report is None:
            return None
        self._reading = None
        if report.fault:  # each reading of a hung driver leaves a process that cannot be killed
            self._interval_s *= 2
        else:
            self._interval_s = min(self._interval_s * 1.2, _LONGEST_INTERVAL_S)
        self._due = time.monotonic() + self._interval_s
        others = [gpu for gpu in report.gpus if gpu.uuid not in self._leased]
        if not {gpu.uuid for gpu in report.gpus if gpu.name != UNLISTED_MIG} >= set(self._leased):
            others = []  # work on an instance that was never listed shows under its GPU
        ours = self.latest = [gpu for gpu in report.gpus if gpu.uuid in self._leased]
        self._readings += any(gpu.memory_used_mib is not None for gpu in ours)
        self._was_busy |= any(gpu.is_busy or gpu.load_percent for gpu in ours)
        self._needed = bool(others or report.fault or ours)
        return next((gpu for gpu in others if any(pid in pids for pid in gpu.computing_pids)), None)

    def close(self) -> None:
        if self._reading:
            self._reading.abandon()
