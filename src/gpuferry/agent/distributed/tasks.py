"""The tasks on one node. All that is known of them is in their folders."""

from __future__ import annotations

import signal
import threading
import time
from contextlib import suppress
from typing import Iterable

from gpuferry.agent import files
from gpuferry.agent.distributed import task_supervisor
from gpuferry.agent.distributed.shape import ROLES
from gpuferry.agent.distributed.task_supervisor import Order
from gpuferry.agent.distributed.wiring import Wiring
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import KILL, Job, Outcome, State
from gpuferry.agent.launcher import Starter
from gpuferry.agent.naming import host_name
from gpuferry.agent.processes import Process
from gpuferry.agent.records import Json
from gpuferry.agent.samples import Sample, Series

_UNSUPERVISED_S = 30
_DYING_S = 30  # a process can be stuck in the driver


def tasks_of(node: Job) -> list[Job]:
    names = (name for name in files.names_in(node.path) if name.partition("-")[0] in ROLES)
    return [Job(node.root, f"{node.id}:{name}") for name in sorted(names)]


class Tasks:
    def __init__(self, node: Job, starter: Starter) -> None:
        self._node = node
        self._starter = starter
        self._by_name = {task.task.path.name: task for task in tasks_of(node)}
        self._supervised_at: dict[str, float] = {}
        self._processor_s: dict[str, float] = {}
        self._samples: dict[str, Sample] = {}
        self._lock = threading.Lock()  # so that no other thread sees a run half prepared

    def __getitem__(self, name: str) -> Job:
        return self._by_name[name]

    def of_attempt(self, attempt: int) -> dict[str, Job]:
        return {
            name: task
            for name, task in list(self._by_name.items())
            if (order := Order.of(task.task.last_attempt())) and order.attempt == attempt
        }

    def active(self) -> dict[str, Job]:
        return {n: task for n, task in list(self._by_name.items()) if task.state().is_active}

    def prepare(self, name: str, order: Order) -> int:
        """Have it get ready for a new run, whose number is returned."""
        task = self._by_name.get(name) or Job(self._node.root, f"{self._node.id}:{name}")
        deadline = time.monotonic() + _DYING_S
        while task.task.supervisor.is_held():  # the last run's, which has only to exit
            if time.monotonic() > deadline:
                raise FerryError(f"the last run of {name} on {host_name()} does not end")
            time.sleep(0.01)
        with self._lock:
            run = task.task.last_attempt().number + task.task.has_state()
            task.forget_requests()
            # The order comes first: a supervisor that found the task active without it would
            # adopt the last run, and report that run's end as this one's.
            order.place(task.task.attempt(run))
            task.task.write_state(State())
            self._supervised_at[name] = time.monotonic()
            self._by_name[name] = task
            self._starter.start(task, again=True)
        return run

    def wire(self, name: str, wiring: Wiring) -> None:
        task_supervisor.wire(self[name].task.last_attempt(), wiring)
        self[name].wake_steward()

    def ask(self, names: Iterable[str], request: str) -> None:
        for task in map(self._by_name.__getitem__, names):
            if task.state().is_active:
                task.request(request)
                task.wake_steward()

    def kill_all(self) -> None:
        self.ask(self.active(), KILL)
        deadline = time.monotonic() + _DYING_S
        while self.active() and time.monotonic() < deadline:
            self.take_census()
            time.sleep(0.05)

    def take_census(self) -> set[Process]:
        """All that may be on the GPUs. Ends a task that has had no supervisor for long."""
        found: set[Process] = set()
        with self._lock:
            for name, task in self.active().items():
                processes, now = task.task.last_attempt().processes(), time.monotonic()
                self._processor_s[name] = sum(process.processor_s for process in processes)
                self._samples[name] = Series(task.task).latest
                found |= processes
                if task.task.supervisor.is_held():
                    self._supervised_at[name] = now
                elif now - self._supervised_at.setdefault(name, now) > _UNSUPERVISED_S:
                    for process in processes:
                        process.signal(signal.SIGKILL)
                    reason = "it has no supervisor, and none can be started"
                    task.finish(Outcome("lost", None, reason))
                elif task.task.supervisor.generation():
                    self._starter.start(task)
        return found

    def report(self, name: str, task: Job) -> Json:
        with self._lock:
            attempt, state = task.task.last_attempt(), task.state()
        exited = None
        if not state.is_active:
            with suppress(OSError):
                exited = attempt.exit_record.stat().st_mtime
        return {
            **state._replace(ended=exited or state.ended)._asdict(),
            "run": attempt.number,
            "processor_s": self._processor_s.get(name, 0),
            "sample": self._samples.get(name, ()),
        }
