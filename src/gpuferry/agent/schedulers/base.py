"""The interface of the four schedulers: an unmanaged host, Slurm, Kubernetes and Spark."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module

from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.records import Json
from gpuferry.core.system.wakeup import Wakeup


class Scheduler(ABC):
    """Decides where and when jobs run. Each `on_NAME` method is the call SCHEDULER.NAME."""

    controller: JobController

    def __init__(self, root: Root, spawner: Spawner) -> None:
        self._root = root
        self._spawner = spawner

    @abstractmethod
    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        """Return what a watchdog on this machine runs for the job."""

    @abstractmethod
    def on_facts(self, _: Channel) -> Json | None:
        """Return the facts that jobs are planned from, or None if the scheduler does not answer."""


def scheduler_named(name: str) -> type[Scheduler]:
    """Import and return a scheduler's class: `Slurm` from `slurm/scheduler.py`, and so on."""
    module = import_module(f"{__package__}.{name}.scheduler")
    kind: type[Scheduler] = getattr(module, name.title())
    return kind
