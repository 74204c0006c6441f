"""The batch script's one command: the supervisor's watchdog, which passes on Slurm's signals."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuferry.agent.run import runner, watchdog
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.schedulers.slurm import endings
from gpuferry.agent.schedulers.slurm.allocation import WARNING, Signals, SlurmAllocation
from gpuferry.agent.schedulers.slurm.submission import Submission, task_suffix
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import State
from gpuferry.core.system import hostname, processes

_FOR_THE_SCRIPT = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU)


def run(root: str, job_id: str, submission_number: str) -> NoReturn:
    hostname.set_host_name(os.environ["SLURMD_NODENAME"])
    job = Job.open(Root(Path(root)), job_id)
    if job.plan.sweep:
        task = int(os.environ["SLURM_ARRAY_TASK_ID"])
        job = job.trials()[job.plan.slurm_request.tasks.index(task)]
    submission, signals = Submission(job, int(submission_number)), Signals()
    number = os.environ["SLURM_ARRAY_JOB_ID" if job.sweep else "SLURM_JOB_ID"]
    is_ours = submission.confirm(number, job.plan.slurm_request.cluster)
    if not (is_ours and Submission(job).number == submission.number and job.status().is_active):
        sys.exit("ferry: the job has ended, or another Slurm job runs it")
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
    # Slurm's record, its mail and dependent jobs go by this.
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
        os.write(1, f"{endings.BEGINNING} on {hostname.host_name()}\n".encode())


def _pass_on_signals(job: Job, signals: Signals) -> None:
    """Forward signals to the user's script. The one that it asked for arrives as `WARNING`."""
    own_pid, asked_for = os.getpid(), job.plan.slurm_request.script_signal

    def pass_on(number: int, _: object) -> None:
        if number == WARNING:
            signals.receive(number)
            number = asked_for or 0
        if number and os.getpid() == own_pid and (leader := job.task.last_attempt().leader()):
            leader.signal(number)

    for number in (WARNING, *_FOR_THE_SCRIPT):
        signal.signal(number, pass_on)
