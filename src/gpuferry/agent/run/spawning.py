"""Starts supervisors, each under a watchdog and detached from the login that asked for it."""

from __future__ import annotations

import os
import signal
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Callable, NoReturn, Sequence

from gpuferry.agent.run import logout
from gpuferry.agent.run.watchdog import FirstRun, run_watchdog
from gpuferry.agent.store import error_log
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system import processes
from gpuferry.core.system.this_agent import agent_command

DISPATCHER = "*"  # stands in place of a job's id for the host's dispatcher

Supervise = Callable[[Root, str], None]  # does the work for a job's id, or for DISPATCHER

_RESPAWN_PAUSE_S = 10
_WATCHDOGS_TURN_S = 1  # a live watchdog first replaces its supervisor in half that time


class Spawner(ABC):
    """Starts watchdogs. It rate-limits repeats for a job, since a watchdog retries by itself."""

    def __init__(self, root: Root, supervise: Supervise) -> None:
        self._root = root
        self._supervise = supervise
        self._not_before: dict[str, float] = {}

    def start(self, job: Job, *, again: bool = False) -> bool:
        """Start the job's watchdog. Return False if one was just started, unless `again`."""
        return self._spawn_rarely(job.id, again=again)

    def start_dispatcher(self) -> None:
        self._spawn_rarely(DISPATCHER)

    @abstractmethod
    def _spawn(self, job_id: str) -> None:
        """Start a watchdog for that job, or for DISPATCHER."""

    def _spawn_rarely(self, job_id: str, *, again: bool = False) -> bool:
        if not again and time.monotonic() < self._not_before.get(job_id, 0):
            return False
        self._not_before[job_id] = time.monotonic() + _RESPAWN_PAUSE_S
        self._spawn(job_id)
        return True


class ForkServer(Spawner):
    """Forks watchdogs for a process that has threads, from a child made before it had any.

    That saves each job the start of an interpreter, and `preload` runs while the client is still
    sending.
    """

    def __init__(
        self,
        root: Root,
        supervise: Supervise,
        *,
        preload: Callable[[], None] = lambda: None,
        to_close: Sequence[int] = (),
        survives_logout: bool = False,
        revives: Job | None = None,
    ) -> None:
        """`survives_logout` says that this process needs no systemd scope for its children.

        `revives` is the job that this process supervises, if it cannot wait for the user's next
        command to replace a killed watchdog.
        """
        super().__init__(root, supervise)
        self._survives_logout = survives_logout
        requests, self._requests = os.pipe()
        if os.fork() == 0:
            try:
                for descriptor in (self._requests, *to_close):
                    os.close(descriptor)
                leave_login()
                preload()
                self._serve(requests)
                if revives:
                    self._revive(revives)
            except Exception:
                error_log.record(root, "the fork server")
            finally:
                os._exit(0)
        os.close(requests)

    def _spawn(self, job_id: str) -> None:
        try:
            os.write(self._requests, f"{job_id}\n".encode())
        except BrokenPipeError:
            # The fork server was killed. This process has threads by now, so it cannot fork.
            from subprocess import DEVNULL, Popen

            streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
            Popen(self._command(self._scope(), job_id), cwd="/", start_new_session=True, **streams)

    def _serve(self, requests: int) -> None:
        with open(requests) as lines:
            for line in lines:
                processes.reap_children()
                if os.fork() == 0:
                    lines.close()
                    self._become_watchdog(line.strip())

    def _revive(self, job: Job) -> None:
        """Become the job's watchdog, if its supervisor has died and no watchdog replaces it."""
        if job.task.status().is_active:
            time.sleep(_WATCHDOGS_TURN_S)
            if not job.task.supervisor.is_held():
                command = self._command(self._scope(), job.id)
                os.execvp(command[0], command)

    def _become_watchdog(self, job_id: str) -> NoReturn:
        os.setsid()
        if scope := self._scope():
            os.execvp(scope[0], self._command(scope, job_id))
        run_watchdog(self._root, partial(self._supervise, self._root, job_id))

    def _scope(self) -> Sequence[str]:
        return () if self._survives_logout else logout.surviving_scope()

    def _command(self, scope: Sequence[str], job_id: str) -> list[str]:
        return [*scope, *agent_command("watchdog", str(self._root.path), job_id)]


class DirectSpawner(Spawner):
    """Forks watchdogs from a process that has no threads and has already left the login."""

    def start_holding(self, job: Job, first: FirstRun) -> None:
        """Start the job's watchdog, whose first supervisor inherits a lock."""
        self._spawn(job.id, first)

    def _spawn(self, job_id: str, first: FirstRun | None = None) -> None:
        if os.fork() == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            kept = first.lock if first else 2
            os.closerange(3, kept)
            os.closerange(kept + 1, 1024)
            run_watchdog(self._root, partial(self._supervise, self._root, job_id), first)


def leave_login() -> None:
    """Detach this process from the login's session, folder and streams."""
    os.setsid()
    os.chdir("/")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    os.close(nowhere)
