"""The interface between the supervisor and whatever gives a job its GPUs."""

from __future__ import annotations

from typing import Callable, Protocol

from gpuferry.agent.run import launch
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.runner import JobRunner
from gpuferry.core.model.plan import Kind
from gpuferry.core.model.state import Outcome, deserves_retry
from gpuferry.core.system.processes import Process


class Deferred(BaseException):
    """The job has gone into a queue, and needs no supervisor until it comes out."""


class RunningAttempt(Protocol):
    """What an allocation can see of an attempt, and do to it."""

    exit_code: int | None  # of the main process, once that has ended
    verdict: Outcome | None  # why ferry is stopping the attempt, if it is
    grace_s: float  # from TERM to KILL
    has_had_term: bool

    def stop(self, verdict: Outcome) -> None:
        """Begin to stop the attempt, unless it is being stopped already."""

    def kill(self) -> None:
        """End the grace period now."""


class Allocation:
    """A job's resources on this machine: a lease, a Slurm allocation, a pod, a Spark stage.

    The supervisor calls these methods in the order of their definitions, once or more for
    each attempt. A scheduler overrides those that it needs.
    """

    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner
        self._job = runner.job
        self._is_distributed = runner.job.plan.kind is Kind.DISTRIBUTED
        # Whether outputs are copied before a retry. A node's tasks (`JOB:ROLE-INDEX`) copy none,
        # since the distributed job does that.
        self.keeps_attempts = ":" not in runner.job.id

    def check(self) -> None:
        """Raise if the resources are gone. The supervisor calls this whenever it waits."""

    def require_turn(self) -> None:
        """Give the resources back and raise `Deferred` if an earlier pipeline step is active."""

    def prepare(self) -> None:
        """Do what has to come before the working copy and the environment are made."""

    def acquire(self) -> None:
        """Get the GPUs and record them in the status, or get the nodes. May raise `Deferred`."""

    def gpu_variables(self) -> dict[str, str]:
        """Return the variables that keep the job on its GPUs."""
        return launch.for_gpus(self._runner.status.gpus, self._job.plan)

    def complete(self, command: Launch) -> Launch:
        """Return the command with whatever the scheduler has to add to it."""
        return command

    def on_running(self, *, is_adopted: bool) -> None:
        """Note that an attempt runs, started by this supervisor or by an earlier one."""

    def on_processes(self, processes: set[Process]) -> None:
        """Note that the attempt's processes have changed."""

    def poll(self, running: RunningAttempt) -> None:
        """Stop the attempt if the scheduler wants the resources back."""

    def forward_term(self, processes: set[Process]) -> set[Process]:
        """Send TERM to the processes that only the scheduler can reach, and return the others."""
        return processes

    def forward_interrupt(self, processes: set[Process]) -> None:
        """Send Ctrl-C to the processes that only the scheduler can reach."""

    def judge(self, running: RunningAttempt, outcome: Outcome) -> Outcome:
        """Return the outcome of an ended attempt, corrected by what the scheduler knows."""
        return outcome

    def can_run_again(self, outcome: Outcome) -> bool:
        """Say whether a retry can use these same resources."""
        return True

    def release(self, outcome: Outcome) -> Outcome | None:
        """Free the resources. Return the job's final outcome, or None if it goes on elsewhere."""
        return outcome

    def after_leaving(self) -> None:
        """Do what has to wait until the supervisor has released the job's lock."""

    def deserves_retry(self, outcome: Outcome) -> bool:
        job, number = self._job, self._runner.attempt.number
        return deserves_retry(outcome, number, job.plan.retries, job.stop_requests.strongest())


NewAllocation = Callable[[JobRunner], Allocation]
