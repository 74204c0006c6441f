"""A job on Kubernetes as the holder sees it: by its pods' heartbeats, and by what clients saw."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.agent import files, records, relaying
from gpuferry.agent.custody import Custody
from gpuferry.agent.distributed.peers import Peer
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job, Outcome, State
from gpuferry.agent.kubernetes import door, ticket
from gpuferry.agent.kubernetes.sight import Sight
from gpuferry.agent.kubernetes.supervisor import disappearance
from gpuferry.agent.kubernetes.tenancy import Tenancy, Tenant
from gpuferry.agent.launcher import Starter
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json

_LOOKING_S = 3  # for a client to find out why a pod was taken away


class KubernetesCustody(Custody):
    keeps_secrets = False

    def __init__(self, starter: Starter) -> None:
        super().__init__(starter)
        self._doors: dict[str, Peer] = {}
        self._knocking = threading.Lock()

    def start(self, job: Job) -> None:
        """All but the Jobs themselves, which the client creates."""
        if job.plan.shape:
            from gpuferry.agent.distributed.node import make_node

            for index in ticket.indexes_of(job):
                make_node(job, index)
        files.private_folder(job.task.path)
        records.create(job.task.path / "state.json", State("queued")._asdict())
        key = {"key": os.urandom(32).hex()}
        records.create(files.private_folder(ticket.folder_of(job)) / "key.json", key)
        (files.private_folder(job.root.kubernetes) / job.id).touch()

    def state(self, job: Job) -> State:
        state, group = job.state(), ticket.group_of(job)
        if job.plan.sweep or job.is_waiting_trial():
            return state._replace(reason=_waiting(group)) if state.is_active else state
        is_attended = any(tenancy.present() for tenancy in _tenancies(job))
        if not state.is_active:
            return self._as_ended(job, state, is_attended)
        if _tenancies(job)[0].present():
            is_waiting = state.state == "queued"
            return state._replace(reason=_waiting(group) or state.reason) if is_waiting else state
        if job.firmest_request():
            return _declare(job, job.cancelled_while_waiting())
        return state._replace(state="queued", gpus=[], reason=_waiting(group))

    def settle(self, group: Job, sight: Sight) -> None:
        """Draw the consequences of what a client has seen."""
        for job in group.trials_with_folders() if group.plan.sweep else [group]:
            for tenancy in _tenancies(job):
                for tenant in tenancy.tenants():
                    if tenant.pod in sight.stopped and not tenant.left:
                        tenancy.give_up(tenant.number)
        if group.trials_with_folders():  # its pods can start, so this one's trouble may pass
            sight = sight._replace(obstacle=None)
        is_over = sight.is_gone or sight.is_finished or sight.obstacle
        begun = group.trials() if is_over else group.trials_with_folders()
        for job in begun if group.plan.sweep else [group]:
            if job.state().is_active and (outcome := _verdict(job, sight)):
                _declare(job, outcome)

    def is_unheard_of(self, job: Job) -> bool:
        return False

    def details(self, job: Job) -> Json:
        return {"hosts": list(job.task.state().hosts), "login": "holder pod"}

    def remark(self, job: Job) -> tuple[object, str] | None:
        reason = _waiting(ticket.group_of(job))
        return (reason, f"queued: {reason}") if reason and self.state(job).reason else None

    def deliver_request(self, job: Job) -> None:
        """Its pod looks for itself."""
        self.state(job)

    def warning(self, job: Job) -> str | None:
        return None

    def gather_outputs(self, job: Job) -> None:
        if job.state().is_active and not job.plan.is_node:
            for tenant in filter(None, (tenancy.present() for tenancy in _tenancies(job))):
                with suppress(FerryError):
                    self._door(job, tenant).call("flush")

    def is_elsewhere(self) -> bool:
        return True

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        tenant = _tenancies(job)[0].present()
        if not (tenant and job.state().state == "running"):
            raise FerryError(f"job {job.id} is not running")
        onward = self._door(job, tenant).connection
        return relaying.relay(channel, onward, operation, job=job.id, **arguments)

    def _as_ended(self, job: Job, state: State, is_attended: bool) -> State:
        """Not before every pod has delivered its outputs, and a client has had a look at them."""
        if state.state not in ("failed", "lost") and not is_attended:
            return state
        cut_short, endings = _cut_short(job), Sight.last_of(ticket.group_of(job)).endings
        if is_attended or any(
            tenant.pod not in endings and time.time() - (tenant.left or 0) < _LOOKING_S
            for tenant in cut_short
        ):
            return State(
                "running" if state.started else "preparing", None, state.gpus, state.started
            )
        for tenant in cut_short:
            if ending := endings.get(tenant.pod):
                return state._replace(reason=ending.reason, hint=ending.hint)
        return state

    def _door(self, job: Job, tenant: Tenant) -> Peer:
        with self._knocking:
            if tenant.pod not in self._doors or self._doors[tenant.pod].connection.failure:
                self._doors[tenant.pod] = door.knock(ticket.group_of(job), tenant)
            return self._doors[tenant.pod]


def _tenancies(job: Job) -> list[Tenancy]:
    return [Tenancy(ticket.group_of(job), index) for index in ticket.indexes_of(job)]


def _cut_short(job: Job) -> list[Tenant]:
    """The pods that were, during its last attempt."""
    try:
        began = (job.task.last_attempt().path / "start.json").stat().st_mtime
    except FileNotFoundError:
        return []
    everyone = (tenant for tenancy in _tenancies(job) for tenant in tenancy.tenants())
    return [tenant for tenant in everyone if tenant.is_cut_short and tenant.heard + 2 > began]


def _waiting(group: Job) -> str | None:
    return Sight.last_of(group).waiting


def _verdict(job: Job, sight: Sight) -> Outcome | None:
    """How a job has ended that has no pod left to say so."""
    tenancy, attempt = _tenancies(job)[0], job.task.last_attempt()
    if (
        sight.obstacle
        and not job.task.state().started
        and (job.plan.shape or not tenancy.present())
    ):
        return sight.obstacle
    if tenancy.present():
        return None
    last = tenancy.tenants()[-1:]
    ending = next((sight.endings[t.pod] for t in last if t.pod in sight.endings), None)
    if sight.is_gone and all(tenant.left for tenant in last):  # else it may have expired
        if not (ticket.folder_of(ticket.group_of(job)) / "handed-over").exists():
            return Outcome("failed", None, "it never reached Kubernetes", f"ferry rerun {job.id}")
        return Outcome("cancelled", None, "its Job was deleted", f"ferry resume {job.id}")
    if ending and attempt.start():
        if attempt.number > job.plan.retries:
            return ending
        attempt.record_verdict(ending)  # for the next pod to tell
    if sight.is_gone or sight.is_finished:
        return ending or next(reversed(list(sight.endings.values())), None) or disappearance(job)
    return None


def _declare(job: Job, outcome: Outcome) -> State:
    for tenant in _tenancies(job)[0].tenants():  # one that was only silent must not undo this
        _tenancies(job)[0].give_up(tenant.number)
    files.private_folder(job.task.path)
    if job.task.state().is_active:
        job.task.supervisor.revoke()
        job.finish(outcome)
    return job.task.state()
