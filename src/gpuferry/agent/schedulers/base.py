"""The interface of the four schedulers: an unmanaged host, Slurm, Kubernetes and Spark."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module

from gpuferry.agent.run import pipelines
from gpuferry.agent.run.controller import ControllerWrapper, JobController, SweepController
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.state import State, Status
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import Wakeup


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


class Schedulers:
    """The schedulers of one agent, each imported at its first use, and their job controllers."""

    def __init__(self, root: Root, spawner: Spawner) -> None:
        self._root = root
        self._spawner = spawner
        self._by_name: dict[str, Scheduler] = {}
        self._sweep_controllers: dict[str, SweepController] = {}

    def __getitem__(self, name: str) -> Scheduler:
        return self._by_name.get(name) or self._by_name.setdefault(
            name, scheduler_named(name)(self._root, self._spawner)
        )

    def controller_of(self, job: Job) -> JobController:
        controller = self.controller_for(job.plan)
        return _StepController(controller, self) if job.plan.after else controller

    def controller_for(self, plan: Plan) -> JobController:
        """Return the scheduler's controller, wrapped to suit a sweep or a distributed job."""
        controller = self[plan.scheduler].controller
        if plan.sweep:
            return self._sweep_controllers.setdefault(plan.scheduler, SweepController(controller))
        if plan.shape:
            from gpuferry.agent.distributed.controller import (
                DistributedJobController,
                NodeController,
            )

            return (NodeController if plan.is_node else DistributedJobController)(controller)
        return controller


class _StepController(ControllerWrapper):
    """Updates a waiting step's earlier steps first, since one of those may have been lost."""

    def __init__(self, inner: JobController, schedulers: Schedulers) -> None:
        super().__init__(inner)
        self._schedulers = schedulers

    def status(self, job: Job) -> Status:
        if not job.status().is_active or job.status().started:
            return self._inner.status(job)
        for earlier in pipelines.awaited(job):
            self._schedulers.controller_of(earlier).status(earlier)
        if not job.is_asked_to_stop() and pipelines.cancel_if_doomed(job):
            self._inner.deliver_request(job)
        status, awaited = self._inner.status(job), pipelines.awaited(job)
        if status.state == State.QUEUED and awaited:
            return status._replace(reason=pipelines.waiting_for(awaited))
        return status

    def is_active_now(self, job: Job) -> bool:
        return (
            self.status(job).is_active if pipelines.awaited(job) else self._inner.is_active_now(job)
        )
