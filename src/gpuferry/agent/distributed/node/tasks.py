"""Starts, stops and reports on the tasks of one node."""

from __future__ import annotations

import json
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

from gpuferry.agent.distributed.cluster_spec import ClusterSpec
from gpuferry.agent.distributed.node.task_supervisor import Order
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.stalls import Work
from gpuferry.agent.store.endings import finish
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.samples import ResourceHistory, Sample
from gpuferry.core.model.state import KILL, Outcome, State, Status
from gpuferry.core.model.topology import ROLES
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_UNSUPERVISED_S = 30
_DYING_S = 30  # a process can be stuck in the driver


def tasks_of(node: Job) -> list[Job]:
    names = (name for name in files.names_in(node.path) if name.partition("-")[0] in ROLES)
    return [Job.open(node.root, f"{node.id}:{name}") for name in sorted(names)]


class Tasks:
    """The node's tasks. Their state is in their folders, so a restarted node finds it again."""

    def __init__(self, node: Job, spawner: Spawner) -> None:
        self._node = node
        self._spawner = spawner
        self._by_name = {task.task.path.name: task for task in tasks_of(node)}
        self._supervised_at: dict[str, float] = {}
        self._work: dict[str, Work] = {}
        self._samples: dict[str, Sample] = {}
        self._lulls: dict[tuple[str, int], Any] = {}  # by task and run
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
        return {n: task for n, task in list(self._by_name.items()) if task.status().is_active}

    def started(self) -> dict[str, Job]:
        """Return the active tasks that have been told to run their script."""
        return {name: task for name, task in self.active().items() if _wiring_of(task).exists()}

    def prepare(self, name: str, order: Order) -> int:
        """Start a supervisor for a new run of the task, and return the run's number."""
        task = self._by_name.get(name) or Job.open(self._node.root, f"{self._node.id}:{name}")
        if _has_accepted(task, order):
            # The coordinator repeats an order whose reply was lost. The first may not have got as
            # far as a supervisor, and a second supervisor exits at once.
            self._spawner.start(task, again=True)
            return task.task.last_attempt().number
        deadline = time.monotonic() + _DYING_S
        while task.task.supervisor.is_held():  # the last run's supervisor is still exiting
            if time.monotonic() > deadline:
                raise FerryError(f"the last run of {name} on {host_name()} does not end")
            time.sleep(0.01)
        with self._lock:
            run = task.task.last_attempt().number + task.task.has_status()
            task.stop_requests.drop_all()
            # The order comes first: a supervisor that found the task active without it would
            # adopt the last run, and report that run's end as this one's.
            order.place(task.task.attempt(run))
            task.task.write_status(Status())
            self._supervised_at[name] = time.monotonic()
            self._by_name[name] = task
            self._spawner.start(task, again=True)
        return run

    def set_cluster_spec(self, name: str, spec: ClusterSpec) -> None:
        """Let a ready task start. The script finds two files at FERRY_CLUSTER and FERRY_SHARDS."""
        folder = self[name].task.last_attempt().path
        for part, value in (("cluster", spec.cluster), ("shards", spec.shards)):
            if value is not None:
                with tempfiles.replacing(folder / f"{part}.json") as temporary:
                    temporary.write_text(json.dumps(value))
        records.write(_wiring_of(self[name]), spec._asdict())
        self[name].wake_runner()

    def ask(self, names: Iterable[str], request: str) -> None:
        for task in map(self._by_name.__getitem__, names):
            if task.status().is_active:
                task.stop_requests.make(request)
                task.wake_runner()

    def kill_all(self) -> None:
        self.ask(self.active(), KILL)
        deadline = time.monotonic() + _DYING_S
        while self.active() and time.monotonic() < deadline:
            self.check_processes()
            time.sleep(0.05)

    def check_processes(self) -> set[Process]:
        """Return the tasks' processes, and restart missing supervisors.

        A task that stays without a supervisor for too long is killed.
        """
        found: set[Process] = set()
        with self._lock:
            for name, task in self.active().items():
                run = task.task.last_attempt()
                processes, now = run.processes(), time.monotonic()
                self._lulls[name, run.number] = (records.read(run.lull_record) or {}).get("lull")
                self._work[name] = Work.of(processes)
                self._samples[name] = ResourceHistory(task.task).latest
                found |= processes
                if task.task.supervisor.is_held():
                    self._supervised_at[name] = now
                elif now - self._supervised_at.setdefault(name, now) > _UNSUPERVISED_S:
                    for process in processes:
                        process.signal(signal.SIGKILL)
                    reason = "it has no supervisor, and none can be started"
                    finish(task, Outcome(State.LOST, None, reason))
                elif task.task.supervisor.generation():
                    self._spawner.start(task)
        return found

    def report(self, name: str, task: Job) -> Json:
        with self._lock:
            attempt, status = task.task.last_attempt(), task.status()
        exited = None
        if not status.is_active:
            with suppress(OSError):
                exited = attempt.exit_record.stat().st_mtime
        return {
            **status._replace(ended=exited or status.ended)._asdict(),
            "run": attempt.number,
            **self._work.get(name, Work(0, 0))._asdict(),
            "sample": self._samples.get(name, ()),
            "has_gap": attempt.gap_mark.exists(),
            "lull": self._lulls.get((name, attempt.number)),
        }


def gpus_given_to(tasks: Iterable[Job]) -> list[Json]:
    """Return the GPUs that the coordinator has given these tasks, each once."""
    orders = filter(None, (Order.of(task.task.last_attempt()) for task in tasks))
    return list({gpu["uuid"]: gpu for order in orders for gpu in order.gpus}.values())


def supervisors_of(tasks: Iterable[Job]) -> set[Process]:
    return set(filter(None, (task.task.supervisor.last_holder() for task in tasks)))


def _has_accepted(task: Job, order: Order) -> bool:
    """Say whether the task's present run is for this order, and is still to start its script."""
    run = task.task.last_attempt()
    is_waiting = task.task.has_status() and task.status().is_active and not task.is_asked_to_stop()
    return is_waiting and Order.of(run) == order and not _wiring_of(task).exists()


def _wiring_of(task: Job) -> Path:
    return task.task.last_attempt().path / "wiring.json"


def writers_of(job: Job) -> list[Job]:
    """Return the parts of a job that have outputs of their own: itself, or its trials or tasks."""
    if job.plan.is_node:
        return [task for task in tasks_of(job) if not task.task.shares_sandbox]
    return job.trials_with_folders() if job.plan.sweep else [job]
