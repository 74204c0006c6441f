"""Runs a job inside a Slurm allocation, where Slurm chooses the GPUs and can end the job."""

from __future__ import annotations

import mmap
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuferry.agent.env import profiles
from gpuferry.agent.run import launch, pipelines, runner, watchdog
from gpuferry.agent.run.allocation import Allocation, Deferred, RunningAttempt
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.schedulers.slurm import commands, endings, node_gpus
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.schedulers.slurm.submission import Submission, task_suffix
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.plan import REQUEUEING_S
from gpuferry.core.model.slurm import expand_hostlist
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import files, processes, this_agent
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process, cgroup_oom_counter, oom_kills
from gpuferry.core.system.this_agent import host_name

WARNING = signal.SIGURG  # warns of the time limit; ignored by default, and otherwise unused

_BROKEN_NODES = "broken-nodes"  # a folder in the job's folder, with an empty file for each node
_REQUEUE_PAUSE_S = 10
_REQUEUE_TRIES = 20
_MOST_EMPTY_ALLOCATIONS = 5
_TAKEN_AWAY = ("PREEMPTED", "NODE_FAIL")
_USUAL_KILL_WAIT = "30 sec"
_RECORDING_S = 2
_FOR_THE_SCRIPT = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU)


class Signals:
    """The signals that Slurm has sent to the batch script, in memory that its forks share."""

    def __init__(self) -> None:
        self._received = mmap.mmap(-1, signal.NSIG)
        for number in (WARNING, signal.SIGTERM):
            signal.signal(number, self.receive)

    def receive(self, number: int, _: object = None) -> None:
        self._received[number] = 1

    @property
    def is_warned(self) -> bool:
        return bool(self._received[WARNING])

    @property
    def is_ending(self) -> bool:
        return bool(self._received[signal.SIGTERM])


class SlurmAllocation(Allocation):
    """One run of the batch script. A retry that cannot happen in it goes back into the queue."""

    def __init__(
        self, runner: JobRunner, submission: Submission, slurm_id: str, signals: Signals
    ) -> None:
        super().__init__(runner)
        self._batch = self._job.plan.slurm_request
        self._submission = submission
        self._id = slurm_id
        self._signals = signals
        self._has_gpus = self._is_requeued = self._is_preempted = self._has_yielded = False
        self._has_had_steps = False
        self._earlier_memory_kills = 0

    def check(self) -> None:
        if self._signals.is_ending:
            raise FerryError("Slurm ended the allocation before the job could start")

    def require_turn(self) -> None:
        """Give up this allocation if an earlier step is still active.

        That happens when the earlier step was submitted anew, or Slurm lost it with its node.
        """
        from gpuferry.agent.schedulers.slurm.staging import ids_of_awaited

        pipelines.cancel_if_doomed(self._job)
        self._runner.pause(0)
        if not pipelines.awaited(self._job):
            return
        in_queue: set[str] = set()
        with suppress(FerryError):
            in_queue = {number for [number] in commands.table("squeue", ["ArrayJobID"], "--me")}
        ids = ids_of_awaited(self._job)
        if ids and all(slurm_id.partition("_")[0] in in_queue for slurm_id in ids):
            self._submit_anew()
        if self._submission.is_latest():
            # The next contact with the login node checks the earlier step, and then submits this
            # job.
            self._submission.open_next()
        raise Deferred

    def prepare(self) -> None:
        runner = self._runner
        if not self._has_gpus:
            self._require_gpus()
        if runner.attempt.number > self._job.plan.retries > 0 and not self._batch.may_be_requeued:
            self._change("Requeue=0")  # it is the last attempt
        if not self._has_gpus:
            hosts = expand_hostlist(os.environ["SLURM_JOB_NODELIST"])
            runner.update(hosts=hosts, allocation=os.environ["SLURM_JOB_ID"])
            if not self._is_distributed:  # a distributed job's nodes each find their own GPUs
                runner.update(gpus=node_gpus.examine(self._job, runner.note))
            self._has_gpus = True

    def acquire(self) -> None:
        """Start the nodes of a distributed job. The GPUs are allocated already."""
        if self._is_distributed:
            from gpuferry.agent.schedulers.slurm import nodes

            nodes.start_nodes(self._job, self._runner.note)

    def gpu_variables(self) -> dict[str, str]:
        if self._batch.keeps_all_gpus:
            return {}
        gpus = self._runner.status.gpus or node_gpus.named_by_slurm()
        if self._job.plan.gpus.number and not gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return {}  # neither Slurm nor the driver names them, so none may be hidden
        return launch.confined_to(gpus)

    def on_running(self, *, is_adopted: bool) -> None:
        self._has_had_steps = False
        self._earlier_memory_kills = oom_kills(cgroup_oom_counter())

    def on_processes(self, processes: set[Process]) -> None:
        self._has_had_steps |= bool(_sruns(processes))

    def poll(self, running: RunningAttempt) -> None:
        is_warned = self._signals.is_warned and self._batch.warning_s
        if self._signals.is_ending and not self._has_yielded:
            self._has_yielded = True
            self._yield_to_slurm(running)
        elif not self._job.task.supervisor.is_ours():
            running.stop(endings.outcome_of("NODE_FAIL", self._job))
        elif is_warned and running.verdict is None and running.exit_code is None:
            running.grace_s = max(self._batch.warning_s - REQUEUEING_S, REQUEUEING_S)
            running.stop(endings.outcome_of("TIMEOUT", self._job))

    def forward_term(self, processes: set[Process]) -> set[Process]:
        """Signal job steps through Slurm, since srun answers TERM by killing its tasks."""
        sruns = _sruns(processes)
        if sruns and self._signal_steps("TERM"):
            processes = {p for p in processes if not p.has_variable("SLURM_SRUN_COMM_PORT")}
        return processes - sruns

    def forward_interrupt(self, processes: set[Process]) -> None:
        if _sruns(processes):
            self._signal_steps("INT")

    def judge(self, running: RunningAttempt, outcome: Outcome) -> Outcome:
        # With a grace time, only the steps are told of a pre-emption, and may exit with 0.
        if self._has_had_steps and not running.verdict and self._is_marked_for_preemption():
            outcome = endings.outcome_of("PREEMPTED", self._job, outcome.exit_code)
            self._runner.attempt.record_verdict(outcome)
            self._is_preempted = True
        endings.copy_to_log_files(self._job, self._runner.attempt)
        ran_out_of_memory = oom_kills(cgroup_oom_counter()) > self._earlier_memory_kills
        if outcome.state == State.FAILED and ran_out_of_memory:
            return endings.outcome_of("OUT_OF_MEMORY", self._job, outcome.exit_code)
        return outcome

    def can_run_again(self, outcome: Outcome) -> bool:
        is_ending = self._signals.is_ending or self._signals.is_warned or self._is_preempted
        is_spoilt = outcome.state == State.TIMEOUT or outcome.lost_node
        return not (is_ending or is_spoilt or endings.state_in_log(self._job))

    def release(self, outcome: Outcome) -> Outcome | None:
        job, attempt = self._job, self._runner.attempt
        if self._is_distributed and job.task.supervisor.is_ours():
            from gpuferry.agent.schedulers.slurm import nodes

            nodes.dismiss_nodes(job)
        if not job.task.supervisor.is_ours():  # Slurm has given up on this node
            return None
        state = endings.state_in_log(job)
        if state and not (outcome.state == State.TIMEOUT and state == endings.REQUEUED):
            outcome = endings.outcome_of(state, job, outcome.exit_code)
        is_up_to_slurm = (
            state == endings.REQUEUED
            or (state in _TAKEN_AWAY and self._batch.may_be_requeued)
            or (state is None and (self._signals.is_ending or self._is_leaving_already()))
        )
        if job.is_asked_to_stop() or not (is_up_to_slurm or self.deserves_retry(outcome)):
            return outcome
        if self.deserves_retry(outcome) and state != endings.REQUEUED:
            attempt.record_verdict(outcome)
            if outcome.lost_node or not attempt.start():
                self._record_broken((outcome.lost_node or host_name()).split(","))
            avoided = self._nodes_to_avoid()  # first, since Slurm soon kills a requeued job
            self._requeue(outcome)
            if avoided:
                self._change(f"ExcNodeList={avoided}")
        return None

    def _record_broken(self, nodes: list[str]) -> None:
        with suppress(OSError):
            for node in nodes:
                (files.private_folder(self._job.path / _BROKEN_NODES) / node).touch()

    def _nodes_to_avoid(self) -> str:
        """Return the nodes found broken plus the user's `--exclude`, or "" to change nothing."""
        if not (broken := sorted(files.names_in(self._job.path / _BROKEN_NODES))):
            return ""
        excluded = re.findall(r"^#SBATCH --exclude=(\S+)$", self._batch.script, re.M)
        avoided = ",".join([*excluded, *broken])
        # With too few nodes left the job would wait for ever, though a lost node may well return.
        script = (self._job.sweep or self._job).path / "batch.sh"
        answer = commands.test_only([*self._batch.options, f"--exclude={avoided}"], script)
        return "" if answer.lacks_nodes else avoided

    def _require_gpus(self) -> None:
        """Leave an allocation without GPUs, where the job would see and take those of others."""
        if not self._was_given_no_gpu():
            return
        reason = "Slurm started it without the GPU that it asked for"
        if self._submission.number <= self._job.plan.retries + _MOST_EMPTY_ALLOCATIONS:
            self._runner.note(f"{reason}; it goes back into Slurm's queue")
            self._submit_anew()
        if not self._submission.is_latest():
            raise Deferred
        raise FerryError(reason, f"ferry rerun {self._job.id}")

    def _was_given_no_gpu(self) -> bool:
        """Say whether Slurm allocated no GPU, as a controller can just after a restart."""
        if not self._job.plan.gpus.number or "CUDA_VISIBLE_DEVICES" in os.environ:
            return False
        while not self._signals.is_ending:
            try:
                described = commands.run("scontrol", "--details", "show", "job", self._id)
                return bool(re.search(r"^ *JOB_GRES=gpu(:[^:,\s]+)?:0$", described, re.M))
            except Refused:
                break
            except Unreachable:
                self._job.task.supervisor.beat()
                time.sleep(1)
        return False

    def _yield_to_slurm(self, running: RunningAttempt) -> None:
        """Stop the attempt after Slurm has sent TERM to every process that it knows."""
        state = endings.state_in_log(self._job)
        if state is None:  # the signal was for the batch script alone
            running.stop(Outcome(State.FAILED, None, "it was sent TERM from outside ferry"))
            return
        verdict = endings.outcome_of(state, self._job)
        if state != endings.REQUEUED and self.deserves_retry(verdict):
            self._requeue(verdict)  # now, since there may be no time after the job has ended
        settings: dict[str, str] = {}
        with suppress(FerryError):
            settings = commands.configuration()
        # Slurm's TERM has reached every process, unless Slurm tracks them only by process group.
        running.has_had_term |= settings.get("ProctrackType") != "proctrack/pgid"
        # End the grace just before Slurm's KILL, which would also stop this process from recording
        # the outcome.
        kill_wait_s = int(settings.get("KillWait", _USUAL_KILL_WAIT).split()[0])
        running.grace_s = min(running.grace_s, max(kill_wait_s - _RECORDING_S, kill_wait_s / 2))
        running.stop(verdict)

    def _is_marked_for_preemption(self) -> bool:
        with suppress(FerryError):
            rows = commands.table("squeue", ["PreemptTime"], f"--jobs={self._id}")
            return any(moment.isdigit() for [moment] in rows)
        return False

    def _is_leaving_already(self) -> bool:
        """Say whether the script has requeued itself, and exited before Slurm told the node."""
        if self._batch.may_be_requeued:
            with suppress(FerryError):
                return ["RUNNING"] not in commands.table("squeue", ["State"], f"--jobs={self._id}")
        return False

    def _signal_steps(self, name: str) -> bool:
        return commands.try_run("scancel", f"--signal={name}", self._id)

    def _change(self, setting: str) -> None:
        commands.try_run("scontrol", "update", f"JobId={self._id}", setting)

    def _requeue(self, outcome: Outcome) -> None:
        if self._is_requeued:
            return
        self._is_requeued = True
        self._runner.note(f"{outcome.reason or 'it failed'}; it goes back into Slurm's queue")
        for _ in range(_REQUEUE_TRIES):
            try:
                commands.run("scontrol", "requeue", self._id)
            except Unreachable:
                time.sleep(_REQUEUE_PAUSE_S)
                continue
            except Refused as refusal:
                if "pending" not in refusal.message:  # else Slurm has done it already
                    self._submit_anew()
            return

    def _submit_anew(self) -> None:
        """Submit a new Slurm job in place of requeueing. On failure, the next contact does it."""
        from gpuferry.agent.schedulers.slurm.staging import submit_once

        with suppress(FerryError):
            # Check that this node has sbatch before a new submission supersedes the running one.
            commands.run("sbatch", "--version")
            submission = self._submission.open_next()
            extra = [f"--exclude={nodes}"] if (nodes := self._nodes_to_avoid()) else []
            after = [self._id]  # the new job waits, since this attempt may still be saving
            submit_once(self._job, submission, time.sleep, held=False, extra=extra, after=after)
            submission.hand_over()


def _sruns(processes: set[Process]) -> set[Process]:
    return {process for process in processes if process.name == "srun"}


def run_batch_script(root: str, job_id: str, submission_number: str) -> NoReturn:
    """Run as the batch script's only command: a watchdog that passes on Slurm's signals."""
    this_agent.set_host_name(os.environ["SLURMD_NODENAME"])
    job = Job.open(Root(Path(root)), job_id)
    if job.plan.sweep:
        task = int(os.environ["SLURM_ARRAY_TASK_ID"])
        job = job.trials()[job.plan.slurm_request.tasks.index(task)]
    submission, signals = Submission(job, int(submission_number)), Signals()
    number = os.environ["SLURM_ARRAY_JOB_ID" if job.sweep else "SLURM_JOB_ID"]
    is_ours = submission.confirm(number, job.plan.slurm_request.cluster)
    if not (is_ours and submission.is_latest() and job.status().is_active):
        sys.exit("ferry: the job has ended, or another Slurm job runs it")
    profiles.adopt()  # a node's profiles can set a proxy or a scratch folder
    processes.set_name("ferry-guard")
    processes.adopt_orphans()  # some sites find a job's processes by their ancestry
    _pass_on_signals(job, signals)
    _take_over(job)

    def new_allocation(supervisor: JobRunner) -> SlurmAllocation:
        return SlurmAllocation(supervisor, submission, number + task_suffix(job), signals)

    watchdog.keep_supervising(
        job.root, lambda: runner.serve(job, lambda wakeup: Supervisor(job, wakeup, new_allocation))
    )
    status = job.task.status()
    # Slurm's accounting, its mail and dependent jobs all use this exit status.
    sys.exit(0 if status.state == State.SUCCEEDED else status.exit_code or 1)


def _take_over(job: Job) -> None:
    """Close the attempt of an earlier allocation, even if its node cannot be told."""
    job.task.supervisor.revoke()
    if job.plan.shape:
        from gpuferry.agent.schedulers.slurm import nodes

        nodes.forget_nodes(job)
    earlier = job.task.last_attempt()
    if earlier.start() or earlier.verdict():
        ending = endings.outcome_of(endings.state_in_log(job) or "NODE_FAIL", job)
        why = (earlier.verdict() or earlier.cause() or ending).reason or "it failed"
        job.task.attempt(earlier.number + 1).note(f"{why}; starting attempt {earlier.number + 1}")
    with suppress(OSError):
        os.write(1, f"{endings.BEGINNING} on {host_name()}\n".encode())


def _pass_on_signals(job: Job, signals: Signals) -> None:
    """Forward signals to the user's script, turning `WARNING` into the one that it asked for."""
    own_pid, asked_for = os.getpid(), job.plan.slurm_request.script_signal

    def pass_on(number: int, _: object) -> None:
        if number == WARNING:
            signals.receive(number)
            number = asked_for or 0
        if number and os.getpid() == own_pid and (leader := job.task.last_attempt().leader()):
            leader.signal(number)

    for number in (WARNING, *_FOR_THE_SCRIPT):
        signal.signal(number, pass_on)
