"""Starting supervisors, free of the login that asked for them.

Each one has a parent that only waits for it and, should it be killed or crash, starts another. So
the time limit and the retries hold with no client around.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, NoReturn, Sequence

from gpuferry.agent import logout, processes, steward
from gpuferry.agent.commands import agent_command
from gpuferry.agent.errors import NoSuchJob
from gpuferry.agent.jobs import Job
from gpuferry.agent.root import Root

_LONGEST_DELAY_S = 60


class Launcher:
    """A child forked while the agent has no threads, which forks in turn.

    That saves each job the start of an interpreter, and the imports happen while the client is
    still sending.
    """

    def __init__(self, root: Path, inherited: Sequence[int]) -> None:
        """`inherited` are descriptors that must close when the agent ends."""
        self._not_before: dict[str, float] = {}
        orders, self._orders = os.pipe()
        if os.fork() == 0:
            for descriptor in (self._orders, *inherited):
                os.close(descriptor)
            _serve(root, orders)
        os.close(orders)

    def start(self, job: Job, *, again: bool = False) -> None:
        """Not again and again, since the guard that was started last keeps trying by itself."""
        if again or time.monotonic() >= self._not_before.get(job.id, 0):
            self._not_before[job.id] = time.monotonic() + _LONGEST_DELAY_S
            os.write(self._orders, f"{job.id}\n".encode())


def _serve(root: Path, orders: int) -> NoReturn:
    try:
        leave_login()
        import_ahead()

        with open(orders) as lines:
            for line in lines:
                if os.fork() == 0:
                    lines.close()
                    os.setsid()
                    _enter_scope_and_guard(str(root), line.strip())
    finally:
        os._exit(0)


def import_ahead() -> None:
    for module in ("ctypes", "gpuferry.agent.supervisor"):
        __import__(module)


def leave_login() -> None:
    os.setsid()
    os.chdir("/")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    os.close(nowhere)


def _enter_scope_and_guard(root: str, job_id: str) -> NoReturn:
    if prefix := logout.surviving_scope():
        os.execvp(prefix[0], [*prefix, *agent_command("guard", root, job_id)])
    guard(root, job_id)


def guard(root: str, job_id: str) -> NoReturn:
    try:
        processes.set_name("ferry-guard")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # at shutdown, the job is to read `lost`
        keep_supervising(lambda: _supervise(root, job_id))
    finally:
        os._exit(0)


def keep_supervising(supervise: Callable[[], None]) -> None:
    """Run it in one child after another, until one ends of its own accord."""
    delay_s = 0.5
    while not _returns_in_child(supervise):
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, _LONGEST_DELAY_S)


def _supervise(root: str, job_id: str) -> None:
    job = Job(Root(Path(root)), job_id)
    if job.plan.batch:
        from gpuferry.agent.slurm.staging import Stager

        steward.serve(job, lambda wakeup: Stager(job, wakeup))
    else:
        from gpuferry.agent.supervisor import Supervisor

        steward.serve(job, lambda wakeup: Supervisor(job, wakeup))


def _returns_in_child(supervise: Callable[[], None]) -> bool:
    try:
        child = os.fork()
    except OSError:
        return False
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        with suppress(NoSuchJob):
            supervise()
        os._exit(0)
    except BaseException:
        import traceback

        traceback.print_exc()  # under Slurm, there is a log for it
    finally:
        os._exit(1)
