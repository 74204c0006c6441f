"""Watches a running attempt until its last process is gone, and stops it when it must stop."""

from __future__ import annotations

import math
import os
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Collection, Sequence

from gpuferry.agent.env import apptainer
from gpuferry.agent.gpus.procfs import sees_drivers_pids
from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.run.allocation import Allocation
from gpuferry.agent.run.log_space import LogSpace
from gpuferry.agent.run.stalls import StallWatch
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job, NodeTask
from gpuferry.agent.store.samples import Meter, Sampler
from gpuferry.agent.store.writes import WriteMonitor
from gpuferry.core.model.gpu import UNLISTED_MIG, Gpu, Report
from gpuferry.core.model.plan import HOST, Kind
from gpuferry.core.model.state import CANCEL, INTERRUPT, KILL, Outcome, State
from gpuferry.core.system import processes
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.locks import HEARTBEAT_S
from gpuferry.core.system.processes import Process
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup, duration_s

if TYPE_CHECKING:
    from gpuferry.agent.run.early_stopping import EarlyStopper

_LEFTOVER_GRACE_S = 2  # for helpers to exit by themselves after the main process
WINDING_DOWN_S = 300
_IDLE_GPU_S = 600
_TICK_S = 0.25
_LISTING_S = 2
# Jobs pick their GPUs as they start, so the checks are frequent at first and then thin out.
_FIRST_GPU_INTERVAL_S = duration_s("gpu-poll", 2)
_LONGEST_GPU_INTERVAL_S = 30.0
_READINGS_THAT_COUNT = 2


def out_of_time(job: Job) -> Outcome:
    reason = f"it reached its time limit of {format_duration(job.plan.time_limit_s or 0)}"
    hint = f"ferry resume {job.id}, with a longer --time"
    return Outcome(State.TIMEOUT, None, reason, hint, may_retry=True)


class Watch:
    """Enforces requests, the time limit and the lease on one attempt, and judges its end."""

    def __init__(
        self,
        job: Job,
        attempt: Attempt,
        wakeup: Wakeup,
        allocation: Allocation,
        streams: Streams | None,
    ) -> None:
        start = attempt.start()
        assert start
        self._job = job
        self._attempt = attempt
        self._start = start
        self._wakeup = wakeup
        self._allocation = allocation
        self._streams = streams
        self._gpus = _GpuWatch([gpu["uuid"] for gpu in job.task.status().gpus if gpu["uuid"]])
        self._meter = Meter(start.monotonic_s, shares_gpus=job.plan.gpus.shares)
        # A distributed job needs no sampler: its coordinator records the sum of its tasks' samples.
        self._sampler = (
            Sampler(job.task) if isinstance(job, NodeTask) or not job.plan.shape else None
        )
        self._writes = WriteMonitor(job, attempt)
        self._stalls = StallWatch(job, attempt)
        self._log_space = LogSpace(job, attempt)
        self._stopper = _early_stopper(job)
        self._leader = attempt.leader()
        self.verdict = attempt.verdict()
        self.grace_s: float = job.plan.grace_s
        self.exit_code: int | None = None
        self._processes: set[Process] = set()
        self.has_had_term = self._mentioned_idle_gpu = False
        self._listing_at = self._beat_at = 0.0
        self._terminate_at = self._kill_at = math.inf

    def until_ended(self) -> Outcome:
        if self.verdict:
            self._terminate_in(0)
        while True:
            shim_lives = self._collect()
            if not shim_lives or time.monotonic() >= min(self._listing_at, self._terminate_at):
                self._list_processes()
            if not shim_lives and not self._processes:
                self._collect()
                self._gpus.close()
                self._mention_idle_gpu()
                self._log_space.release()
                self._writes.record()
                outcome = self._outcome()
                if self._stopper:
                    self._stopper.conclude(outcome)
                return outcome
            self._allocation.poll(self)
            self._stop_if_due()
            self._send_signals()
            self._writes.poll_if_due(self._processes)
            self._log_space.poll()
            if self._sampler and self.exit_code is None:
                self._sampler.take_if_due(
                    lambda: self._meter.read(self._processes, self._gpus.latest)
                )
            if time.monotonic() - self._start.monotonic_s > _IDLE_GPU_S:
                self._mention_idle_gpu()
            # If the shim is gone, copy the output here, or the job would block on a full pipe.
            orphaned = self._streams.sources if self._streams and not shim_lives else []
            self._wakeup.sleep(_TICK_S, orphaned)

    def stop(self, verdict: Outcome) -> None:
        if self.verdict is None:
            self.verdict = verdict
            with suppress(OSError):
                self._job.task.write_using_ballast(self._attempt.verdict_record, verdict._asdict())
            self._terminate_in(0)
            self._list_processes()

    def kill(self) -> None:
        self._terminate_at = self._kill_at = 0

    def _collect(self) -> bool:
        """Reap children and note the exit status. Return whether the shim lives."""
        ended, _ = processes.reap_children()
        shim_lives = self._start.keeper.is_alive
        if self._streams and not shim_lives:
            self._streams.copy_to_logs()
        if self.exit_code is None:
            adopted = ended.get(self._leader.pid) if self._leader else None
            self.exit_code = self._attempt.exit_code() if adopted is None else adopted
        if time.monotonic() >= self._beat_at:
            self._job.task.supervisor.beat()
            self._beat_at = time.monotonic() + HEARTBEAT_S
        return shim_lives

    def _list_processes(self) -> None:
        found = self._attempt.processes(known=list(self._processes))
        if found != self._processes:
            with suppress(OSError):
                self._allocation.on_processes(found)
        self._processes = found
        self._listing_at = time.monotonic() + _LISTING_S

    def _stop_if_due(self) -> None:
        request, plan = self._job.stop_requests.strongest(), self._job.plan
        # A coordinator enforces the time limit itself, counting from when all tasks have started.
        limit_s = None if plan.shape else plan.time_limit_s
        if request == KILL:
            self.kill()
        if self.exit_code is not None:
            self._terminate_in(_LEFTOVER_GRACE_S)
        elif request in (CANCEL, KILL):
            self.stop(Outcome(State.CANCELLED))
        elif limit_s and time.monotonic() - self._start.monotonic_s >= limit_s:
            self.stop(out_of_time(self._job))
        elif gpu := self._gpus.unleased_gpu_in_use({process.pid for process in self._processes}):
            reason = f"it was stopped for using GPU {gpu.id}, which is outside its lease"
            hint = (
                "leave CUDA_VISIBLE_DEVICES as ferry sets it, and choose with --gpus or --gpu-ids"
            )
            self.stop(Outcome(State.FAILED, None, reason, hint))
        elif request == INTERRUPT:
            self._interrupt()
        elif stalled_outcome := self._stalls.poll(self._processes, self._gpus.latest):
            self.stop(stalled_outcome)
        elif self._stopper and not self.verdict and (behind := self._stopper.poll()):
            self.stop(behind)

    def _mention_idle_gpu(self) -> None:
        if self._gpus.was_always_idle and not self._mentioned_idle_gpu:
            self._mentioned_idle_gpu = True
            self._attempt.note(
                "warning: the job was never seen on its GPU; if it needs none, use --gpus 0"
            )

    def _interrupt(self) -> None:
        """Send INT to the main process and those that stayed in its group, as Ctrl-C would."""
        self._list_processes()
        self._job.stop_requests.take_interrupt(self._attempt)
        if self._leader and self._leader.is_alive and self._job.plan.container:
            for process in self._signal_targets():
                with suppress(ProcessLookupError):
                    if os.getpgid(process.pid) == self._leader.pid:
                        process.signal(signal.SIGINT)
        elif self._leader and self._leader.is_alive:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader.pid, signal.SIGINT)
        self._allocation.forward_interrupt(self._processes)

    def _signal_targets(self) -> set[Process]:
        """Return the processes that get INT and TERM: not Apptainer's, unless only they remain."""
        if self._job.plan.container and self._job.plan.kind is not Kind.DISTRIBUTED:
            return apptainer.inside(self._processes, self._leader) or self._processes
        return self._processes

    def _terminate_in(self, seconds: float) -> None:
        self._terminate_at = min(self._terminate_at, time.monotonic() + seconds)
        self._kill_at = min(self._kill_at, self._terminate_at + self.grace_s)

    def _send_signals(self) -> None:
        if time.monotonic() >= self._kill_at:
            self._writes.before_killing(self._processes)
            for process in _parents_first(self._processes):
                process.signal(signal.SIGKILL)
        elif time.monotonic() >= self._terminate_at and self._processes and not self.has_had_term:
            # Send TERM only once: a process that starts afterwards may be saving the job's work.
            self.has_had_term = True
            self._writes.before_killing(
                p for p in self._processes if not p.survives(signal.SIGTERM)
            )
            for process in _parents_first(self._allocation.forward_term(self._signal_targets())):
                process.signal(signal.SIGTERM)
                process.signal(signal.SIGCONT)
            if self.verdict is None:
                self._attempt.note(
                    "warning: stopping processes that the job left behind; "
                    "to let them finish, have the script wait for them, as a shell does with `wait`"
                )

    def _ended_by_interrupt(self, code: int) -> bool:
        """Say whether Ctrl-C ended the job. A job can ignore it, and fail much later."""
        if not self._attempt.interruption.exists():
            return False
        since_s = time.time() - self._attempt.interruption.stat().st_mtime
        return code == 128 + signal.SIGINT or since_s < WINDING_DOWN_S

    def _outcome(self) -> Outcome:
        code = self.exit_code
        if self.verdict:
            return self.verdict._replace(exit_code=code)
        if code is None:
            return self._job.lost("ferry's processes were killed, so its exit status is unknown")
        if code == 0:
            return Outcome(State.SUCCEEDED, 0)
        if self._job.is_asked_to_stop() or self._ended_by_interrupt(code):
            return Outcome(State.CANCELLED, code)
        if cause := self._attempt.cause():
            return cause
        if self._job.plan.kind is Kind.DISTRIBUTED:
            return self._outcome_without_cause(code)
        starved = processes.oom_kills(self._start.oom_counter) > self._start.out_of_memory_kills
        if code == 128 + signal.SIGKILL and starved:
            reason = f"it was killed for using more memory than {host_name()} could give it"
            hint = "a smaller batch, fewer data-loading workers, or less data held in memory"
            hint = hint if self._job.plan.scheduler == HOST else f"more --memory, {hint}"
            return Outcome(State.FAILED, code, reason, hint, may_retry=True)
        if self._job.task.disk_is_full():  # the job's own error may be missing from its log
            reason = f"the disk on {host_name()} is full, or your quota is"
            hint = f"ferry clean --on {self._job.plan.target}, and then ferry resume {self._job.id}"
            return Outcome(State.FAILED, code, reason, hint, may_retry=True)
        return Outcome(State.FAILED, code, may_retry=True)

    def _outcome_without_cause(self, code: int) -> Outcome:
        """Judge a distributed job whose coordinator has failed, and has not recorded why."""
        reason = f"it failed while the disk on {host_name()} was too full to record why"
        if code == 128 + signal.SIGKILL or not self._job.task.has_gap_in_logs():
            self._attempt.note("warning: the tasks' last lines may be missing from the log")
            how = "was killed" if code == 128 + signal.SIGKILL else f"ended with status {code}"
            reason = f"its coordinator on {host_name()} {how}"
        own_code = None if code == FerryError.exit_status else code
        return Outcome(State.FAILED, own_code, reason, f"ferry resume {self._job.id}", True)


def _early_stopper(job: Job) -> EarlyStopper | None:
    if not (job.sweep and job.sweep.plan.trial_table.stops_early):
        return None
    from gpuferry.agent.run.early_stopping import EarlyStopper

    return EarlyStopper(job, job.sweep)


def _parents_first(family: set[Process]) -> list[Process]:
    """Sort by age, since a shell that saw its child die first would run its next line."""
    return sorted(family, key=lambda process: (process.start, process.pid))


class _GpuWatch:
    """Notices when a job uses a GPU that it has not leased, or never uses those that it has."""

    def __init__(self, leased: Sequence[str]) -> None:
        self.latest: list[Gpu] = []  # the leased GPUs, as last read
        self._leased = leased
        self._reading: Reading | None = None
        self._interval_s = _FIRST_GPU_INTERVAL_S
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
        except OSError as error:  # the job may have used up the limit on processes
            report = Report(fault=str(error))
        if report is None:
            return None
        self._reading = None
        if report.fault:
            # Back off, since each reading of a hung driver leaves a process that cannot be killed.
            self._interval_s *= 2
        else:
            self._interval_s = min(self._interval_s * 1.2, _LONGEST_GPU_INTERVAL_S)
        self._due = time.monotonic() + self._interval_s
        others = [gpu for gpu in report.gpus if gpu.uuid not in self._leased]
        if not sees_drivers_pids():
            others = []
        if not {gpu.uuid for gpu in report.gpus if gpu.name != UNLISTED_MIG} >= set(self._leased):
            others = []  # work on an unlisted MIG instance shows under its parent GPU
        ours = self.latest = [gpu for gpu in report.gpus if gpu.uuid in self._leased]
        self._readings += any(gpu.memory_used_mib is not None for gpu in ours)
        self._was_busy |= any(_may_be_used_by(pids, gpu) for gpu in ours)
        self._needed = bool(others or report.fault or ours)
        return next((gpu for gpu in others if any(pid in pids for pid in gpu.computing_pids)), None)

    def close(self) -> None:
        if self._reading:
            self._reading.abandon()


def _may_be_used_by(pids: Collection[int], gpu: Gpu) -> bool:
    """Say whether a job may be computing on its GPU. A desktop or server on it does not count."""
    if any(pid in pids for pid in gpu.computing_pids) or gpu.load_percent:
        return True
    is_identified = sees_drivers_pids() and not gpu.has_unlisted_work
    return not is_identified and gpu.is_busy
