"""A distributed job, and a node of one, as seen from outside."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from gpuferry.agent.custody import Custody
from gpuferry.agent.distributed import exposure
from gpuferry.agent.distributed.node import endpoint_of
from gpuferry.agent.distributed.progress import Progress
from gpuferry.agent.distributed.shape import NO_LAUNCHER
from gpuferry.agent.errors import FerryError, NoSuchJob
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.jobs import ACTIVE_STATES, Job, Outcome, State
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json


class _Wrapper(Custody):
    def __init__(self, inner: Custody) -> None:
        self._inner = inner
        self.keeps_secrets = inner.keeps_secrets

    def admit(self, job: Job, facts: HostFacts) -> None:
        """Neither waits in a host's own queue."""

    def start(self, job: Job) -> None:
        self._inner.start(job)

    def is_unheard_of(self, job: Job) -> bool:
        return self._inner.is_unheard_of(job)

    def deliver_request(self, job: Job) -> None:
        self._inner.deliver_request(job)

    def gather_outputs(self, job: Job) -> None:
        self._inner.gather_outputs(job)


class DistributedCustody(_Wrapper):
    def state(self, job: Job) -> State:
        """To its supervisor, it runs from when the coordinator does."""
        state, progress = self._inner.state(job), Progress.of(job)
        gpus = {
            (task["host"], gpu["uuid"], gpu["index"]): {**gpu, "host": task["host"]}
            for task in progress.tasks
            for gpu in task["gpus"]
        }
        state = state._replace(started=progress.started, gpus=list(gpus.values()))
        is_current = progress.attempt == job.task.last_attempt().number
        if state.state != "running" or (is_current and progress.is_running):
            return state
        reason = progress.reason if is_current else None
        return state._replace(state="queued" if reason else "preparing", reason=reason, gpus=[])

    def is_going(self, job: Job) -> bool:
        return self._inner.is_going(job)

    def details(self, job: Job) -> Json:
        assert job.plan.shape
        inner, progress, tasks = self._inner.details(job), Progress.of(job), []
        for task in progress.tasks:
            is_outdated = task["state"] in ACTIVE_STATES and not job.state().is_active
            tasks.append({**task, "state": job.state().state} if is_outdated else task)
        hosts = dict.fromkeys(task["host"] for task in tasks)
        return {
            **inner,
            "hosts": list(hosts) or inner["hosts"],
            "tasks": tasks,
            "former_tasks": progress.former,
            "culprit": progress.culprit,
            "nodes": {endpoint.node: endpoint.host for endpoint in job.plan.shape.endpoints},
        }

    def remark(self, job: Job) -> tuple[object, str] | None:
        return self._inner.remark(job)

    def warning(self, job: Job) -> str | None:
        shape = job.plan.shape
        assert shape
        if job.plan.scheduler:
            is_exposed = shape.launcher != NO_LAUNCHER
            lines = [self._inner.warning(job), exposure.WARNING if is_exposed else None]
            return "\n".join(filter(None, lines)) or None
        if all((job.root.jobs / endpoint.node).exists() for endpoint in shape.endpoints):
            return None
        return (
            f"ferry's folder is not on shared storage, so the job cannot survive the loss of "
            f"{job.plan.host}, the node that has its checkpoints"
        )

    def has_offspring(self, job: Job) -> bool:
        return self._inner.has_offspring(job)

    def is_elsewhere(self) -> bool:
        return self._inner.is_elsewhere()

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        return self._inner.relay(job, channel, operation, **arguments)


class NodeCustody(_Wrapper):
    def start(self, job: Job) -> None:
        """Returns once it listens."""
        super().start(job)
        began = time.monotonic()
        while not endpoint_of(job):
            if not (state := self._inner.state(job)).is_active:
                job.discard()
                raise FerryError(state.reason or "the node did not start", state.hint)
            time.sleep(max(0.004, (time.monotonic() - began) / 10))

    def state(self, job: Job) -> State:
        assert job.plan.shape
        with suppress(NoSuchJob, OSError):
            whole, holder = Job(job.root, job.plan.shape.job), job.task.supervisor.last_holder()
            is_alive = holder and holder.is_alive
            if job.state().is_active and not (is_alive or whole.state().is_active):
                job.finish(Outcome("cancelled"))  # its machine went down, or was taken away
            if whole.plan.scheduler:
                return job.state()
        return self._inner.state(job)

    def details(self, job: Job) -> Json:
        endpoint = endpoint_of(job)
        return {**super().details(job), "endpoint": endpoint and endpoint._asdict()}

    def warning(self, job: Job) -> str | None:
        assert job.plan.shape
        is_exposed = job.plan.shape.launcher != NO_LAUNCHER and exposure.has_other_users()
        lines = [self._inner.warning(job), exposure.WARNING if is_exposed else None]
        return "\n".join(filter(None, lines)) or None
