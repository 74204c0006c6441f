"""The Kubernetes scheduler, as the agent in the holder pod sees it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.base import Scheduler
from gpuferry.agent.schedulers.kubernetes import folder, retention
from gpuferry.agent.schedulers.kubernetes.allocation import PodAllocation
from gpuferry.agent.schedulers.kubernetes.controller import KubernetesJobController
from gpuferry.agent.store import endings, pins
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model import kubernetes
from gpuferry.core.model.kubernetes import HolderAccess, ObservedStatus
from gpuferry.core.model.state import State
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import NoSuchJob, NotYet
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import Wakeup

_CREATING_S = 60
_TICK_S = 0.2


class Kubernetes(Scheduler):
    """Keeps the jobs' folders. Clients report to it what they see on the API server."""

    controller: KubernetesJobController

    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = KubernetesJobController(spawner)

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        if not job.plan.is_node:
            return Supervisor(job, wakeup, PodAllocation)
        from gpuferry.agent.distributed.node.runner import NodeRunner

        return NodeRunner(job, wakeup, lambda: node_facts.given_gpus(job))

    def on_facts(self, _: Channel) -> Json:
        # Every submission calls this after setting its pin, so none can slip past `retire`.
        _require_in_service()
        return node_facts.facts_with(self._root)

    def on_holder_access(self, _: Channel, job: str) -> Json:
        """Return the holder's address and the job's key, for the client to put in its Secret."""
        address = os.environ.get(kubernetes.SERVICE_ADDRESS) or os.environ[kubernetes.POD_ADDRESS]
        key = folder.key_of(Job.open(self._root, job))
        is_confined = kubernetes.CONFINED in os.environ
        return HolderAccess(key, address, retention.has_own_claim(), is_confined)._asdict()

    def on_has_own_claim(self, _: Channel) -> bool:
        _require_in_service()
        return retention.has_own_claim()

    def on_retire(self, channel: Channel, keeps_files: bool) -> bool:
        """Retire a holder that has no jobs. `keeps_files` says that its files outlast the pod."""

        def is_disposable() -> bool:
            needs = self.on_needs(channel)
            return not needs["jobs"] and (keeps_files or not needs["holds"])

        return retention.retire(self._root, is_disposable=is_disposable)

    def on_drop_stale_locks(self, _: Channel) -> None:
        retention.drop_stale_locks(self._root)

    def on_mark_created(self, _: Channel, job: str) -> None:
        (folder.folder_of(Job.open(self._root, job)) / "handed-over").touch()

    def on_withdraw(self, _: Channel, job: str) -> None:
        """Discard a job that Kubernetes has refused."""
        with suppress(NoSuchJob):
            group = Job.open(self._root, job)
            for endpoint in group.plan.shape.endpoints if group.plan.shape else ():
                Job.open(self._root, endpoint.node).discard()
            group.discard()
        self.on_mark_deleted(_, [job])

    def on_wait_for_change(self, channel: Channel, patience_s: float) -> None:
        """Wait for `patience_s`, or until a pod leaves its job."""
        deadline, before = time.monotonic() + patience_s, self._departures()
        while time.monotonic() < deadline and self._departures() <= before:
            channel.sleep(_TICK_S)

    def on_unsettled_jobs(self, _: Channel) -> list[str]:
        """Return the jobs that may still have objects in the cluster."""
        return [
            job for job in files.names_in(self._root.kubernetes) if self._can_be_reconciled(job)
        ]

    def on_report_observed(self, _: Channel, statuses: dict[str, Json]) -> dict[str, str]:
        """Record what a client observed. Return the states of jobs whose objects can be deleted."""
        ended: dict[str, str] = {}
        for job_id, record in statuses.items():
            try:
                group = Job.open(self._root, job_id)
            except NoSuchJob:
                ended[job_id] = State.LOST
                continue
            self.controller.settle(
                group, folder.save_observed(group, ObservedStatus.from_json(record))
            )
            if group.plan.sweep:
                endings.conclude_sweep(group)
            parts = [group, *group.trials_with_folders()]
            if not any(self.controller.status(part).is_active for part in parts):
                ended[job_id] = group.status().state
        return ended

    def on_ended_jobs(self, _: Channel) -> list[str]:
        """Return the jobs that may still have objects, but need no pod any more."""
        jobs = files.names_in(self._root.kubernetes)
        return [job for job in jobs if not self._is_active(job)]

    def on_mark_deleted(self, _: Channel, jobs: list[str]) -> None:
        """Record that these jobs' objects have been deleted."""
        for job in set(jobs) & set(files.names_in(self._root.kubernetes)):
            (self._root.kubernetes / job).unlink(missing_ok=True)

    def on_needs(self, _: Channel) -> Json:
        """Return the jobs that may still have objects, and whether the holder is in use."""
        is_in_use = files.names_in(self._root.jobs) or files.names_in(self._root.caches)
        return {
            "jobs": files.names_in(self._root.kubernetes),
            "holds": bool(is_in_use),
            "has_own_claim": retention.has_own_claim(),
            "is_receiving": bool(pins.live_pins(self._root)),
        }

    def _is_active(self, job_id: str) -> bool:
        with suppress(NoSuchJob):
            return Job.open(self._root, job_id).status().is_active
        return False

    def _can_be_reconciled(self, job_id: str) -> bool:
        """Return False while a client is still creating the job's objects."""
        with suppress(NoSuchJob):
            job = Job.open(self._root, job_id)
            if not (folder.folder_of(job) / "handed-over").exists() and job.status().is_active:
                age_s = time.time() - (job.path / "job.json").stat().st_mtime
                return age_s > _CREATING_S and not job.accepted_by.is_alive
        return True

    def _departures(self) -> set[Path]:
        jobs = files.names_in(self._root.kubernetes)
        return {left for job in jobs for left in self._root.jobs.glob(f"{job}/0/pods/*/*.left")}


def _require_in_service() -> None:
    """Raise if the holder is retired, so that the client retries and starts a new holder."""
    if retention.is_retired():
        raise NotYet("waiting for `ferry clean` to remove the holder pod")
