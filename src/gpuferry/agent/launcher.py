"""Starting supervisors, free of the login that asked for them.

Each one has a parent that only waits for it and, should it be killed, starts another. So the time
limit and the retries hold with no client around.
"""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import NoReturn, Sequence

from gpuferry.agent import logout, processes
from gpuferry.agent.commands import agent_command
from gpuferry.agent.jobs import Job

_MAX_RESTARTS = 20


class Launcher:
    """A child forked while the agent has no threads, which forks in turn.

    That saves each job the start of an interpreter, and the imports happen while the client is
    still sending.
    """

    def __init__(self, root: Path, inherited: Sequence[int]) -> None:
        """`inherited` are descriptors that must close when the agent ends."""
        orders, self._orders = os.pipe()
        if os.fork() == 0:
            for descriptor in (self._orders, *inherited):
                os.close(descriptor)
            _serve(root, orders)
        os.close(orders)

    def start(self, job: Job) -> None:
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
    from gpuferry.agent.supervisor import supervise

    try:
        processes.set_name("ferry-guard")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # at shutdown, the job is to read `lost`
        for _ in range(_MAX_RESTARTS):
            if (supervisor := os.fork()) == 0:
                supervise(root, job_id)
                break
            if not os.WIFSIGNALED(os.waitpid(supervisor, 0)[1]):
                break
            time.sleep(0.5)
    finally:
        os._exit(0)
