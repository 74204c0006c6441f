"""Distinguishes a job that has stalled from one that only prints nothing."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from contextlib import suppress
from typing import Collection, Mapping, NamedTuple, Sequence

from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job, NodeTask
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.model.state import Outcome, Stall, State
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.waiting import duration_s

_USUAL_WINDOW_S = duration_s("stall", 300)
_READINGS_PER_WINDOW = 30
# A task below both rates is idle. They allow for a waiting framework that still polls, and for an
# experiment tracker that still reports.
_IDLE_SHARE = 0.03  # of a processor
_IDLE_BYTES_PER_S = 20_000


class Work(NamedTuple):
    """What a task's living processes have done so far."""

    processor_s: float
    moved_bytes: int  # read and written

    @classmethod
    def of(cls, processes: Collection[Process]) -> Work:
        return cls(sum(p.processor_s for p in processes), sum(p.moved_bytes for p in processes))

    def is_idle_since(self, earlier: Work, length_s: float) -> bool:
        # A total falls when a process exits, which is a sign of life too, hence `abs`.
        return (
            abs(self.processor_s - earlier.processor_s) < _IDLE_SHARE * length_s
            and abs(self.moved_bytes - earlier.moved_bytes) < _IDLE_BYTES_PER_S * length_s
        )


class Activity(NamedTuple):
    """A task's running totals at one moment."""

    at_s: float
    log_bytes: int
    work: Work
    is_gpu_busy: bool
    has_stopped_process: bool  # by a signal or a debugger

    @classmethod
    def take(
        cls, at_s: float, attempt: Attempt, processes: Collection[Process], gpus: Sequence[Gpu]
    ) -> Activity:
        log_bytes = 0
        for name in ("stdout", "stderr"):
            with suppress(OSError):
                log_bytes += (attempt.path / name).stat().st_size
        return cls(
            at_s,
            log_bytes,
            Work.of(processes),
            any(gpu.load_percent for gpu in gpus),
            any(process.is_stopped for process in processes),
        )


class Lull(NamedTuple):
    """What a task that has printed nothing for a whole window did in it."""

    is_idle: bool
    has_stopped_process: bool


class LullDetector:
    """Judges a task by the readings of the last `window_s` seconds."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._readings: deque[Activity] = deque()

    def add(self, last: Activity) -> Lull | None:
        readings = self._readings
        readings.append(last)
        while len(readings) > 1 and last.at_s - readings[1].at_s >= self._window_s:
            readings.popleft()
        first = readings[0]
        length_s = last.at_s - first.at_s
        if length_s < self._window_s or last.log_bytes != first.log_bytes:
            return None
        is_gpu_idle = not any(reading.is_gpu_busy for reading in readings)
        is_idle = is_gpu_idle and last.work.is_idle_since(first.work, length_s)
        return Lull(is_idle, all(reading.has_stopped_process for reading in readings))


def window_s(job: Job) -> float:
    """Return how long a job must do nothing before it shows as stalled."""
    return min(job.plan.stall_limit_s or _USUAL_WINDOW_S, _USUAL_WINDOW_S)


def stopped_task(lulls: Mapping[str, Lull | None]) -> str | None:
    """Return a task with a stopped process, which is the likely cause of a stall."""
    return next((task for task, lull in lulls.items() if lull and lull.has_stopped_process), None)


def are_stalled(lulls: Mapping[str, Lull | None], *, in_lockstep: bool) -> bool:
    """Say whether the tasks of a distributed job, taken together, make no progress."""
    quiet = [lull for lull in lulls.values() if lull]
    if not quiet or len(quiet) < len(lulls):
        return False
    # Workers in lockstep may spin while they wait for a stopped one, so being busy is no progress.
    if in_lockstep and stopped_task(lulls):
        return True
    return all(lull.is_idle for lull in quiet)


def stalled_outcome(job: Job, stall: Stall) -> Outcome:
    reason = f"it made no progress for {format_duration(job.plan.stall_limit_s or 0)}"
    reason += f", probably because of {stall.task}" if stall.task else ""
    hint = f"ferry logs {job.id} 2>/dev/null | tail for its last output; or a longer --stall-limit"
    return Outcome(State.FAILED, None, reason, hint, may_retry=True)


class StallRecord:
    """Keeps an attempt's record of whether it is stalled, and tells whoever follows the job."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job = job
        self._attempt = attempt
        self._stall = attempt.stall()

    def update(self, *, is_stalled: bool, suspect: str | None = None) -> Outcome | None:
        """Record whether the attempt is stalled now. Return an outcome at the stall limit."""
        now = time.time()
        since = self._stall.since if self._stall else now - window_s(self._job)
        stall = Stall(since, suspect) if is_stalled else None
        if stall != self._stall:
            with suppress(OSError, FerryError):  # a full disk must not stop the training
                records.write(self._attempt.stall_record, stall._asdict() if stall else {})
                if stall and not self._stall:
                    self._attempt.note(f"warning: {stall.describe(now)}")
                    if self._job.plan.notifies:
                        from gpuferry.agent.store import notifying

                        notifying.post_stall(self._job, stall.describe(now))
            self._stall = stall
        limit_s = self._job.plan.stall_limit_s
        if stall and limit_s and now >= stall.since + limit_s:
            return stalled_outcome(self._job, stall)
        return None


class StallWatch:
    """Watches an attempt for stalls. A distributed task only reports to its coordinator."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._attempt = attempt
        self._is_task = isinstance(job, NodeTask)
        self._detector = LullDetector(window_s(job))
        self._record = StallRecord(job, attempt)
        self._lull: Lull | None = None
        if self._is_task:  # a supervisor that was killed may have left a lull that has since ended
            with suppress(OSError):
                attempt.lull_record.unlink()
        self._interval_s = window_s(job) / _READINGS_PER_WINDOW
        # A coordinator judges stalls by its tasks' lulls. A shell or a notebook is meant to wait.
        is_exempt = job.plan.is_service or (job.plan.shape and not self._is_task)
        # A batch script's own steps may be computing on nodes that cannot be seen from here.
        has_other_nodes = job.plan.batch and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
        self._due = math.inf if is_exempt or has_other_nodes else 0.0

    def poll(self, processes: Collection[Process], gpus: Sequence[Gpu]) -> Outcome | None:
        """Take a reading if one is due. Return an outcome once the job is to be stopped."""
        if (now := time.monotonic()) < self._due:
            return None
        self._due = now + self._interval_s
        lull = self._detector.add(Activity.take(now, self._attempt, processes, gpus))
        if not self._is_task:
            return self._record.update(is_stalled=bool(lull and lull.is_idle))
        if lull != self._lull:
            with suppress(OSError):
                records.write(self._attempt.lull_record, {"lull": lull})
                self._lull = lull
        return None
