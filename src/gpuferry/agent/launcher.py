"""Starting supervisors, each under its guard, free of the login that asked for them."""

from __future__ import annotations

import os
import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Sequence

from gpuferry.agent import logout, processes
from gpuferry.agent.commands import agent_command
from gpuferry.agent.guard import DISPATCHER, guard
from gpuferry.agent.jobs import Job
from gpuferry.agent.root import Root

if TYPE_CHECKING:
    from gpuferry.agent.gpus.model import Gpu
    from gpuferry.agent.guard import Granted
    from gpuferry.agent.sharing.ledger import Lease

_REVIVAL_PAUSE_S = 10


class Starter(ABC):
    """Not again and again for one job, since the guard that was started last keeps trying."""

    def __init__(self) -> None:
        self._not_before: dict[str, float] = {}

    def start(self, job: Job, *, again: bool = False) -> bool:
        return self._start_rarely(job.id, 0 if again else _REVIVAL_PAUSE_S)

    def start_dispatcher(self) -> None:
        self._start_rarely(DISPATCHER, _REVIVAL_PAUSE_S)

    @abstractmethod
    def _start_guard(self, charge: str) -> None:
        """For a job's id, or for the dispatcher."""

    def _start_rarely(self, charge: str, pause_s: float) -> bool:
        if pause_s and time.monotonic() < self._not_before.get(charge, 0):
            return False
        self._not_before[charge] = time.monotonic() + _REVIVAL_PAUSE_S
        self._start_guard(charge)
        return True


class Launcher(Starter):
    """An agent's: a child forked while the agent has no threads, which forks in turn.

    That saves each job the start of an interpreter, and the imports happen while the client is
    still sending.
    """

    def __init__(
        self, root: Path, inherited: Sequence[int] = (), *, is_sheltered: bool = False
    ) -> None:
        """It closes `inherited`. One that is sheltered from the logout already needs no scope."""
        super().__init__()
        self._root, self._is_sheltered = str(root), is_sheltered
        orders, self._orders = os.pipe()
        if os.fork() == 0:
            for descriptor in (self._orders, *inherited):
                os.close(descriptor)
            _serve(root, orders, is_sheltered)
        os.close(orders)

    def _start_guard(self, charge: str) -> None:
        try:
            os.write(self._orders, f"{charge}\n".encode())
        except BrokenPipeError:  # it has been killed, and this process has threads by now
            from subprocess import DEVNULL, Popen

            scope = () if self._is_sheltered else logout.surviving_scope()
            command = [*scope, *agent_command("guard", self._root, charge)]
            streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
            Popen(command, cwd="/", start_new_session=True, **streams)


class Forker(Starter):
    """For a process that has no threads, and is already free of the login."""

    def __init__(self, root: Root) -> None:
        super().__init__()
        self._root = str(root.path)

    def start_with(self, job: Job, lease: Lease, gpus: list[Gpu]) -> None:
        self._start_guard(job.id, (lease, gpus))

    def _start_guard(self, charge: str, granted: Granted = None) -> None:
        if os.fork() == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            kept = granted[0].lock if granted else 2
            os.closerange(3, kept)
            os.closerange(kept + 1, 1024)
            guard(self._root, charge, granted)


def _serve(root: Path, orders: int, is_sheltered: bool) -> NoReturn:
    try:
        leave_login()
        import_ahead()

        with open(orders) as lines:
            for line in lines:
                processes.reap_children()
                if os.fork() == 0:
                    lines.close()
                    os.setsid()
                    if is_sheltered:
                        guard(str(root), line.strip())
                    _enter_scope_and_guard(str(root), line.strip())
    finally:
        os._exit(0)


def import_ahead() -> None:
    for module in ("ctypes", "gpuferry.agent.building", "gpuferry.agent.sharing.supervisor"):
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
