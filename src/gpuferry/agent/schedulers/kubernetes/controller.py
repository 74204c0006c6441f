"""Finds a Kubernetes job's status in the holder, from pods' heartbeats and what clients saw."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.agent.distributed.peers import Peer
from gpuferry.agent.run import pipelines
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers.kubernetes import folder, pod_server
from gpuferry.agent.schedulers.kubernetes.allocation import disappearance
from gpuferry.agent.schedulers.kubernetes.pod_lease import PodLease, PodRecord
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.kubernetes import ObservedStatus
from gpuferry.core.model.state import Outcome, State, Status, deserves_retry
from gpuferry.core.rpc import relay
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_LOOKING_S = 3  # how long a client gets to find out why a pod was taken away


class KubernetesJobController(JobController):
    saves_secrets = False

    def __init__(self, spawner: Spawner) -> None:
        super().__init__(spawner)
        self._pod_connections: dict[str, Peer] = {}
        self._connecting = threading.Lock()

    def start(self, job: Job) -> None:
        """Prepare the job's folder. The client creates the Kubernetes Jobs themselves."""
        if job.plan.shape:
            from gpuferry.agent.distributed.node.runner import make_node

            for index in folder.indexes_of(job):
                make_node(job, index)
        files.private_folder(job.task.path)
        records.create(job.task.path / "state.json", Status(State.QUEUED)._asdict())
        key = {"key": os.urandom(32).hex()}
        records.create(files.private_folder(folder.folder_of(job)) / "key.json", key)
        (files.private_folder(job.root.kubernetes) / job.id).touch()

    def status(self, job: Job) -> Status:
        status, group = job.status(), folder.group_of(job)
        if job.plan.sweep or job.is_waiting_trial():
            return status._replace(reason=_waiting(group)) if status.is_active else status
        is_attended = any(pod_lease.present() for pod_lease in _pod_leases(job))
        if not status.is_active:
            return self._as_ended(job, status, is_attended)
        if _pod_leases(job)[0].present():
            waiting = _waiting(group) if status.state == State.QUEUED else None
            return status._replace(reason=waiting or status.reason)
        if job.is_asked_to_stop():
            return self.declare(job, job.cancelled_while_waiting())
        return status._replace(state=State.QUEUED, gpus=[], reason=_waiting(group))

    def settle(self, group: Job, observed: ObservedStatus) -> None:
        """Record the end of each job that a client's observation shows to have no pod left."""
        for job in group.trials_with_folders() if group.plan.sweep else [group]:
            for pod_lease in _pod_leases(job):
                for record in pod_lease.pods():
                    if record.pod in observed.stopped and not record.left:
                        pod_lease.give_up(record.number)
        # Some trials have started, so a pod's failure to start may be temporary.
        if group.trials_with_folders():
            observed = observed._replace(obstacle=None)
        is_over = observed.is_gone or observed.is_finished or observed.obstacle
        begun = group.trials() if is_over else group.trials_with_folders()
        for job in begun if group.plan.sweep else [group]:
            if job.status().is_active and (outcome := _verdict(job, observed)):
                self.declare(job, outcome)

    def is_status_stale(self, job: Job) -> bool:
        return False

    def details(self, job: Job) -> Json:
        return {"hosts": list(job.task.status().hosts), "login": "holder pod"}

    def notice(self, job: Job) -> tuple[object, str] | None:
        reason = _waiting(folder.group_of(job))
        return (reason, f"queued: {reason}") if reason and self.status(job).reason else None

    def deliver_request(self, job: Job) -> None:
        """End a job that has no pod. A pod sees the request by itself."""
        self.status(job)

    def warning(self, job: Job) -> str | None:
        return None

    def gather_outputs(self, job: Job) -> None:
        if job.status().is_active and not job.plan.is_node:
            for record in filter(None, (pod_lease.present() for pod_lease in _pod_leases(job))):
                with suppress(FerryError):
                    self._connection_to(job, record).call("flush")

    def is_elsewhere(self) -> bool:
        return True

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        record = _pod_leases(job)[0].present()
        if not (record and job.status().state == State.RUNNING):
            raise FerryError(f"job {job.id} is not running")
        onward = self._connection_to(job, record).connection
        return relay.relay(channel, onward, operation, job=job.id, **arguments)

    def _lock_out_runner(self, job: Job) -> bool:
        pod_lease = _pod_leases(job)[0]
        # A pod that was only silent must not come back and overwrite the job's end.
        for record in pod_lease.pods():
            pod_lease.give_up(record.number)
        return super()._lock_out_runner(job)

    def _as_ended(self, job: Job, status: Status, is_attended: bool) -> Status:
        """Return an ended job's status, but as active while its pods are still delivering.

        If a pod was cut short, a client also gets a moment to report the cause.
        """
        if status.state not in (State.FAILED, State.LOST) and not is_attended:
            return status
        cut_short, endings = _cut_short(job), folder.last_observed(folder.group_of(job)).endings
        if is_attended or any(
            record.pod not in endings and time.time() - (record.left or 0) < _LOOKING_S
            for record in cut_short
        ):
            state = State.RUNNING if status.started else State.PREPARING
            return Status(state, gpus=status.gpus, started=status.started)
        for record in cut_short:
            if ending := endings.get(record.pod):
                return status._replace(reason=ending.reason, hint=ending.hint)
        return status

    def _connection_to(self, job: Job, record: PodRecord) -> Peer:
        with self._connecting:
            peer = self._pod_connections.get(record.pod)
            if not peer or peer.connection.failure:
                peer = pod_server.connect(folder.group_of(job), record)
                self._pod_connections[record.pod] = peer
            return peer


def _pod_leases(job: Job) -> list[PodLease]:
    return [PodLease(folder.group_of(job), index) for index in folder.indexes_of(job)]


def _cut_short(job: Job) -> list[PodRecord]:
    """Return the pods evicted or lost during the latest attempt."""
    try:
        began = (job.task.last_attempt().path / "start.json").stat().st_mtime
    except FileNotFoundError:
        return []
    everyone = (record for pod_lease in _pod_leases(job) for record in pod_lease.pods())
    return [record for record in everyone if record.is_cut_short and record.heard + 2 > began]


def _waiting(group: Job) -> str | None:
    if steps := pipelines.awaited(group):
        return pipelines.waiting_for(steps)
    return folder.last_observed(group).waiting


def _verdict(job: Job, observed: ObservedStatus) -> Outcome | None:
    """Return the outcome of a job that has no pod left to record one, or None if it goes on."""
    pod_lease, attempt = _pod_leases(job)[0], job.task.last_attempt()
    if (
        observed.obstacle
        and not job.task.status().started
        and (job.plan.shape or not pod_lease.present())
    ):
        return observed.obstacle
    if pod_lease.present():
        return None
    last = pod_lease.pods()[-1:]
    ending = next((observed.endings[t.pod] for t in last if t.pod in observed.endings), None)
    # If a pod only fell silent, its Job may have expired rather than been deleted.
    if observed.is_gone and all(record.left for record in last):
        if not (folder.folder_of(folder.group_of(job)) / "handed-over").exists():
            return Outcome(
                State.FAILED, None, "it never reached Kubernetes", f"ferry rerun {job.id}"
            )
        return Outcome(State.CANCELLED, None, "its Job was deleted", f"ferry resume {job.id}")
    if ending and attempt.start():
        if not deserves_retry(ending, attempt.number, job.plan.retries):
            return ending
        attempt.record_verdict(ending)  # the next pod logs this as the reason for the retry
    if observed.is_gone or observed.is_finished:
        return ending or next(reversed(list(observed.endings.values())), None) or disappearance(job)
    return None
