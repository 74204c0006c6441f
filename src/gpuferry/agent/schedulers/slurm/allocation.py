"""The batch script's one command: it guards the supervisor, and passes on Slurm's signals."""

from __future__ import annotations

import mmap
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Callable, NoReturn

from gpuferry.agent.run import watchdog
from gpuferry.agent.schedulers.slurm import commands, endings
from gpuferry.agent.schedulers.slurm.submission import Submission, task_suffix
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import State
from gpuferry.core.system import hostname, processes

WARNING = signal.SIGURG  # ignored until it is handled, and of use to nobody else

_FOR_THE_SCRIPT = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU)


class Allocation:
    """What Slurm has told this run of the batch script, in memory that its forks share."""

    def __init__(self, booking: Submission, slurm_id: str) -> None:
        self.booking = booking
        self.id = slurm_id
        self.is_doomed = False  # by what the supervisor has found out
        self._heard = mmap.mmap(-1, signal.NSIG)
        for number in (WARNING, signal.SIGTERM):
            signal.signal(number, self.hear)

    def lacks_gpus(self) -> bool:
        """A controller that has just been restarted can grant none to a job that asked for some."""
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            return False
        try:
            described = commands.run("scontrol", "--details", "show", "job", self.id)
        except commands.Refused:
            return False
        return bool(re.search(r"^ *JOB_GRES=gpu(:[^:,\s]+)?:0$", described, re.MULTILINE))

    def hear(self, number: int, _: object = None) -> None:
        self._heard[number] = 1

    @property
    def is_warned(self) -> bool:
        return bool(self._heard[WARNING])

    @property
    def is_ending(self) -> bool:
        return bool(self._heard[signal.SIGTERM])


def run_batch_script(
    root: str, job_id: str, booking_number: str, supervise: Callable[[Job, Allocation], None]
) -> NoReturn:
    hostname.call_host(os.environ["SLURMD_NODENAME"])
    job = Job.open(Root(Path(root)), job_id)
    if job.plan.sweep:
        task = int(os.environ["SLURM_ARRAY_TASK_ID"])
        job = job.trials()[job.plan.slurm_request.tasks.index(task)]
    booking = Submission(job, int(booking_number))
    number = os.environ["SLURM_ARRAY_JOB_ID" if job.sweep else "SLURM_JOB_ID"]
    allocation = Allocation(booking, number + task_suffix(job))
    is_ours = booking.confirm(number, job.plan.slurm_request.cluster)
    if not (is_ours and Submission(job).number == booking.number and job.status().is_active):
        sys.exit("ferry: the job has ended, or another Slurm job runs it")
    processes.set_name("ferry-guard")
    processes.adopt_orphans()  # some sites find a job's processes by their ancestry
    _pass_on_signals(job, allocation)
    _take_over(job)
    watchdog.keep_supervising(lambda: supervise(job, allocation))
    status = job.task.status()
    # Slurm's record, its mail and dependent jobs go by this.
    sys.exit(0 if status.state == State.SUCCEEDED else status.exit_code or 1)


def _take_over(job: Job) -> None:
    """Whatever ran before is over, since Slurm says so, even if its node cannot be told."""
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


def _pass_on_signals(job: Job, allocation: Allocation) -> None:
    """Those for the batch script come to this process. The one it asked for comes as `WARNING`."""
    guard, asked_for = os.getpid(), job.plan.slurm_request.script_signal

    def pass_on(number: int, _: object) -> None:
        if number == WARNING:
            allocation.hear(number)
            number = asked_for or 0
        if number and os.getpid() == guard and (leader := job.task.last_attempt().leader()):
            leader.signal(number)

    for number in (WARNING, *_FOR_THE_SCRIPT):
        signal.signal(number, pass_on)
