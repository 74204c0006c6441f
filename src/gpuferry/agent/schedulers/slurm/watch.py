"""Watching an attempt that Slurm, too, can stop, and whose steps only Slurm can reach."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable

from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.schedulers.slurm import commands, endings
from gpuferry.agent.schedulers.slurm.allocation import Allocation
from gpuferry.agent.store.jobs import Attempt, Job
from gpuferry.core.model.plan import REQUEUEING_S
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.wakeup import Wakeup

_USUAL_KILL_WAIT = "30 sec"
_RECORDING_S = 2


class AllocatedWatch(Watch):
    def __init__(
        self,
        job: Job,
        attempt: Attempt,
        wakeup: Wakeup,
        streams: Streams | None,
        allocation: Allocation,
        on_eviction: Callable[[Outcome], None],
    ) -> None:
        super().__init__(job, attempt, wakeup, None, streams)
        self._allocation = allocation
        self._on_eviction = on_eviction
        self._is_evicted = self._has_had_steps = False

    def _decide(self) -> None:
        is_warned = self._allocation.is_warned and self._job.plan.slurm_request.warning_s
        if self._allocation.is_ending and not self._is_evicted:
            self._is_evicted = True
            self._yield_to_slurm(endings.state_in_log(self._job))
        elif not self._job.task.supervisor.is_ours():
            self._condemn(endings.outcome_of("NODE_FAIL", self._job))
        elif is_warned and self._verdict is None and self._exit_code is None:
            self._grace_s = max(self._job.plan.slurm_request.warning_s - REQUEUEING_S, REQUEUEING_S)
            self._condemn(endings.outcome_of("TIMEOUT", self._job))
        super()._decide()

    def _take_census(self) -> None:
        super()._take_census()
        self._has_had_steps |= any(process.name == "srun" for process in self._processes)

    def _terminate(self, targets: set[Process]) -> None:
        """Given TERM itself, srun would kill its tasks outright."""
        sruns = {process for process in targets if process.name == "srun"}
        if sruns and self._signal_steps("TERM"):
            targets = {task for task in targets if not task.has_variable("SLURM_SRUN_COMM_PORT")}
        super()._terminate(targets - sruns)

    def _interrupt(self) -> None:
        self._take_census()
        super()._interrupt()
        if any(process.name == "srun" for process in self._processes):
            self._signal_steps("INT")

    def _signal_steps(self, name: str) -> bool:
        with suppress(FerryError):
            commands.run("scancel", f"--signal={name}", self._allocation.id)
            return True
        return False

    def _outcome(self) -> Outcome:
        outcome = super()._outcome()
        # With a grace time, only the steps are told of a pre-emption, and may exit with 0.
        if self._has_had_steps and not self._verdict and self._is_marked_for_preemption():
            outcome = endings.outcome_of("PREEMPTED", self._job, outcome.exit_code)
            self._attempt.record_verdict(outcome)
            self._allocation.is_doomed = True
        return outcome

    def _is_marked_for_preemption(self) -> bool:
        with suppress(FerryError):
            rows = commands.table("squeue", ["PreemptTime"], f"--jobs={self._allocation.id}")
            return any(moment.isdigit() for [moment] in rows)
        return False

    def _yield_to_slurm(self, state: str | None) -> None:
        """Slurm has sent TERM to every process that it knows, and will send KILL in its time."""
        if state is None:  # the signal was for the batch script alone
            self._condemn(Outcome(State.FAILED, None, "it was sent TERM from outside ferry"))
            return
        verdict = endings.outcome_of(state, self._job)
        if state != endings.REQUEUED:
            self._on_eviction(verdict)
        settings = _slurm_settings()
        self._terminated |= settings.get("ProctrackType") != "proctrack/pgid"  # which misses some
        # Just ahead of Slurm's KILL, which would also end this process before it records anything.
        kill_wait_s = int(settings.get("KillWait", _USUAL_KILL_WAIT).split()[0])
        self._grace_s = min(self._grace_s, max(kill_wait_s - _RECORDING_S, kill_wait_s / 2))
        self._condemn(verdict)


def _slurm_settings() -> dict[str, str]:
    try:
        return commands.configuration()
    except FerryError:
        return {}
