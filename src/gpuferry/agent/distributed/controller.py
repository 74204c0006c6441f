"""The controllers of a distributed job and of its nodes, which wrap the scheduler's own."""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent.distributed.coordinator.progress import Progress
from gpuferry.agent.distributed.node.runner import endpoint_of
from gpuferry.agent.run.controller import ControllerWrapper
from gpuferry.agent.store.endings import finish
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import HOST
from gpuferry.core.model.state import ACTIVE_STATES, Outcome, State, Status
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.core.system.records import Json


class _Wrapper(ControllerWrapper):
    def admit(self, job: Job, facts: HostFacts) -> None:
        """Do nothing: neither a distributed job nor a node waits in the host's own queue."""


class DistributedJobController(_Wrapper):
    """Adds the coordinator's record of the tasks to what the scheduler knows."""

    def status(self, job: Job) -> Status:
        """Report the job as running only once its tasks are, not when its coordinator starts."""
        status, progress = self._inner.status(job), Progress.of(job)
        gpus = {
            (task["host"], gpu["uuid"], gpu["index"]): {**gpu, "host": task["host"]}
            for task in progress.tasks
            if task["state"] in ACTIVE_STATES or not status.is_active
            for gpu in task["gpus"]
        }
        status = status._replace(started=progress.started, gpus=list(gpus.values()))
        is_current = progress.attempt == job.task.last_attempt().number
        if status.state != State.RUNNING or (is_current and progress.is_running):
            return status
        reason = progress.reason if is_current else None
        return status._replace(
            state=State.QUEUED if reason else State.PREPARING, reason=reason, gpus=[]
        )

    def is_active_now(self, job: Job) -> bool:
        return self._inner.is_active_now(job)

    def details(self, job: Job) -> Json:
        inner, progress, tasks = self._inner.details(job), Progress.of(job), []
        for task in progress.tasks:
            is_outdated = task["state"] in ACTIVE_STATES and not job.status().is_active
            tasks.append({**task, "state": job.status().state} if is_outdated else task)
        is_lost = job.status().state == State.LOST
        hosts = dict.fromkeys(t["host"] for t in tasks if is_lost or t["state"] != State.LOST)
        return {
            **inner,
            "hosts": list(hosts) or inner["hosts"],
            "tasks": tasks,
            "former_tasks": progress.former,
            "culprit": progress.culprit,
            "nodes": {endpoint.node: endpoint.host for endpoint in job.plan.topology.endpoints},
        }

    def warning(self, job: Job) -> str | None:
        topology = job.plan.topology
        if job.plan.scheduler != HOST:
            return self._inner.warning(job)
        if all((job.root.jobs / endpoint.node).exists() for endpoint in topology.endpoints):
            return None
        return (
            f"ferry's folder is not on shared storage, so the job cannot survive the loss of "
            f"{job.plan.host}, the node that has its checkpoints"
        )


class NodeController(_Wrapper):
    """Looks after one node, which is a job of its own on its machine."""

    def start(self, job: Job) -> None:
        """Start the node, and wait until it listens."""
        super().start(job)
        began = time.monotonic()
        while not endpoint_of(job):
            if not (status := self._inner.status(job)).is_active:
                job.discard()
                raise FerryError(status.reason or "the node did not start", status.hint)
            time.sleep(max(0.004, (time.monotonic() - began) / 10))

    def status(self, job: Job) -> Status:
        try:
            whole = Job.open(job.root, job.plan.topology.job)
        except NoSuchJob:  # it is on another host of a pool, or a `clean` was cut short
            if job.plan.scheduler == HOST:
                return self._inner.status(job)
            whole = None
        holder = job.task.supervisor.last_holder()
        is_wanted = (holder and holder.is_alive) or (whole and whole.status().is_active)
        # The node's machine went down, or was never allocated.
        if job.status().is_active and not is_wanted:
            with suppress(OSError):  # on a full disk, the next status call ends the node
                files.private_folder(job.task.path)
                finish(job, Outcome(State.CANCELLED))
            return job.status_after(Outcome(State.CANCELLED))
        return self._inner.status(job) if whole and whole.plan.scheduler == HOST else job.status()

    def details(self, job: Job) -> Json:
        endpoint = endpoint_of(job)
        return {"hosts": [job.plan.host], "endpoint": endpoint and endpoint._asdict()}
