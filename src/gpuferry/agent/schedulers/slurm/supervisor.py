"""The supervisor inside an allocation, where Slurm chooses the GPUs and can end the job."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import NoReturn

from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import launch, runner
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.schedulers.slurm import commands, endings, log_files, node_facts
from gpuferry.agent.schedulers.slurm.allocation import Allocation, run_batch_script
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.schedulers.slurm.submission import Submission
from gpuferry.agent.schedulers.slurm.watch import AllocatedWatch
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import hostlist
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import processes
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.wakeup import Wakeup

_REQUEUE_PAUSE_S = 10
_REQUEUE_TRIES = 20
_MOST_EMPTY_ALLOCATIONS = 5
_TAKEN_AWAY = ("PREEMPTED", "NODE_FAIL")


def occupy(root: str, job_id: str, booking_number: str) -> NoReturn:
    run_batch_script(root, job_id, booking_number, supervise)


def supervise(job: Job, allocation: Allocation) -> None:
    runner.serve(job, lambda wakeup: _AllocatedSupervisor(job, wakeup, allocation))


class _AllocatedSupervisor(Supervisor):
    def __init__(self, job: Job, wakeup: Wakeup, allocation: Allocation) -> None:
        super().__init__(job, wakeup)
        self._batch = job.plan.slurm_request
        self._allocation = allocation
        self._has_gpus = self._is_requeued = False

    def run(self) -> None:
        if self._attempt.start() or not self._was_given_no_gpu():
            super().run()
            return
        # Here it would see every GPU of the node, and take those of other jobs.
        reason = "Slurm started it without the GPU that it asked for"
        booking = self._allocation.booking
        if booking.number <= self._job.plan.retries + _MOST_EMPTY_ALLOCATIONS:
            self._note(f"{reason}; it goes back into Slurm's queue")
            self._submit_anew()
        if Submission(self._job).number == booking.number:
            self._finish(Outcome(State.FAILED, None, reason, f"ferry rerun {self._job.id}"))

    def _was_given_no_gpu(self) -> bool:
        while self._job.plan.gpus.number and not self._allocation.is_ending:
            with suppress(Unreachable):
                return self._allocation.lacks_gpus()
            self._job.task.supervisor.beat()
            time.sleep(1)
        return False

    def _prepare(self) -> Environment:
        if self._attempt.number > self._job.plan.retries > 0 and not self._batch.may_be_requeued:
            with suppress(FerryError):  # it is the last attempt
                commands.run("scontrol", "update", f"JobId={self._allocation.id}", "Requeue=0")
        if not self._has_gpus:
            hosts = hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
            self._update(hosts=hosts, allocation=os.environ["SLURM_JOB_ID"])
            if not self._is_distributed:  # whose nodes each look for themselves
                self._update(gpus=node_facts.examine(self._job, self._note))
            self._has_gpus = True
        return super()._prepare()

    def _take_gpus(self) -> None:
        """Slurm has, before this process began."""
        if self._is_distributed:
            from gpuferry.agent.schedulers.slurm import nodes

            nodes.start_nodes(self._job, self._note)

    def _dismiss_nodes(self) -> None:
        if self._is_distributed and self._job.task.supervisor.is_ours():
            from gpuferry.agent.schedulers.slurm import nodes

            super()._dismiss_nodes()
            nodes.cancel_annexes(self._job)

    def _gpu_variables(self) -> dict[str, str]:
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if devices is None and self._job.plan.gpus.number:  # the site hides the others its own way
            return {}
        return launch.confined_to([devices] if devices else [])

    def _new_watch(self, streams: Streams | None) -> Watch:
        return AllocatedWatch(
            self._job, self._attempt, self._wakeup, streams, self._allocation, self._on_eviction
        )

    def _watch(self, streams: Streams | None) -> Outcome:
        kills = processes.out_of_memory_kills_in_cgroup()
        outcome = super()._watch(streams)
        log_files.deliver(self._job, self._attempt)
        if outcome.state == State.FAILED and processes.out_of_memory_kills_in_cgroup() > kills:
            return endings.outcome_of("OUT_OF_MEMORY", self._job, outcome.exit_code)
        return outcome

    def _retries_here(self, outcome: Outcome) -> bool:
        allocation = self._allocation
        is_over = allocation.is_ending or allocation.is_warned or allocation.is_doomed
        is_over = is_over or bool(outcome.lost_node or endings.state_in_log(self._job))
        return self._deserves_retry(outcome) and outcome.state != State.TIMEOUT and not is_over

    def _on_eviction(self, verdict: Outcome) -> None:
        """At once, since Slurm may not leave the time to do it after the job has ended."""
        if self._deserves_retry(verdict):
            self._requeue(verdict)

    def _finish(self, outcome: Outcome) -> None:
        if not self._job.task.supervisor.is_ours():  # Slurm has given up on this node
            return
        state = endings.state_in_log(self._job)
        if state and not (outcome.state == State.TIMEOUT and state == endings.REQUEUED):
            outcome = endings.outcome_of(state, self._job, outcome.exit_code)
        is_up_to_slurm = (
            state == endings.REQUEUED
            or (state in _TAKEN_AWAY and self._batch.may_be_requeued)
            or (state is None and (self._allocation.is_ending or self._is_leaving_already()))
        )
        if self._job.firmest_request() or not (is_up_to_slurm or self._deserves_retry(outcome)):
            super()._finish(outcome)
        elif self._deserves_retry(outcome) and state != endings.REQUEUED:
            self._attempt.record_verdict(outcome)
            self._requeue(outcome)
            if outcome.lost_node or not self._attempt.start():
                self._avoid(outcome.lost_node or host_name())

    def _is_leaving_already(self) -> bool:
        """A script can requeue itself and exit before Slurm has told the node."""
        if self._batch.may_be_requeued:
            with suppress(FerryError):
                rows = commands.table("squeue", ["State"], f"--jobs={self._allocation.id}")
                return ["RUNNING"] not in rows
        return False

    def _avoid(self, node: str) -> None:
        earlier = re.findall(r"^#SBATCH --exclude=(\S+)$", self._batch.script, re.MULTILINE)
        nodes = ",".join([*earlier, node])
        with suppress(FerryError):
            commands.run(
                "scontrol", "update", f"JobId={self._allocation.id}", f"ExcNodeList={nodes}"
            )

    def _outcome_of(self, failure: Exception) -> Outcome:
        is_the_nodes_fault = isinstance(failure, node_facts.BrokenGpu)
        return super()._outcome_of(failure)._replace(may_retry=is_the_nodes_fault)

    def _pause(self, seconds: float) -> None:
        super()._pause(seconds)
        if self._allocation.is_ending:
            raise FerryError("Slurm ended the allocation before the job could start")

    def _requeue(self, outcome: Outcome) -> None:
        if self._is_requeued:
            return
        self._is_requeued = True
        self._note(f"{outcome.reason or 'it failed'}; it goes back into Slurm's queue")
        for _ in range(_REQUEUE_TRIES):
            try:
                commands.run("scontrol", "requeue", self._allocation.id)
            except Unreachable:
                time.sleep(_REQUEUE_PAUSE_S)
                continue
            except Refused as refusal:
                if "pending" not in refusal.message:  # else Slurm has done it already
                    self._submit_anew()
            return

    def _submit_anew(self) -> None:
        """For a site that forbids requeueing. Failing here leaves it to the next contact."""
        from gpuferry.agent.schedulers.slurm.staging import book

        with suppress(FerryError):
            commands.run("sbatch", "--version")  # a node that cannot must not fence this job off
            booking = self._allocation.booking.open_next()
            # This attempt may still be saving its work.
            after = [f"--dependency=afterany:{self._allocation.id}"]
            book(self._job, booking, time.sleep, held=False, extra=after)
            booking.hand_over()
