"""Applies the scheduling rule to this user's own jobs, and leases what it grants."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import Callable, Sequence

from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.queue import occupancy, rule
from gpuferry.agent.queue.ledger import Lease, Ledger
from gpuferry.agent.queue.rule import GpuState, Grant, Schedule
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request, UserQueue
from gpuferry.agent.queue.waitlist import PARKED, PREPARING, Waitlist
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.gpu import Gpu, Report
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_FRESH_S = 0.1


class Observation:
    """A ledger snapshot and a driver reading, in that order.

    The order matters: the driver then shows whatever an ended lease has left running.
    """

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.snapshot = Ledger().snapshot()
        self.reading = Reading()

    def renewed(self) -> Observation:
        """Return this observation while it is fresh, and otherwise a new one."""
        if time.monotonic() - self._began < _FRESH_S:
            return self
        self.reading.abandon()
        return Observation()


def await_report(reading: Reading, pause: Callable[[], None]) -> Report:
    try:
        while (report := reading.poll(wait_s=0.1)) is None:
            pause()
        return report
    finally:
        reading.abandon()


def require_enough(request: Request, report: Report) -> None:
    if len(request.candidates) < request.number:
        problem = report.fault or f"only {len(request.candidates)} of them can be used"
        raise FerryError(f"the GPUs of {host_name()} have failed: {problem}")


def own_queue(
    requests: Sequence[Request], since: float, kept_since: float | None = None
) -> UserQueue:
    return UserQueue("", os.geteuid(), since, requests, kept_since)


def own_schedule(
    snapshot: LedgerSnapshot, gpu_states: Sequence[GpuState], queue: UserQueue
) -> Schedule:
    """Add `queue` to the ledger's queues, and return its part of the schedule."""
    ours = {(queue.uid, request.job) for request in queue.requests}
    grants, favoured = rule.schedule(snapshot.with_queue(queue), gpu_states, time.time())
    return Schedule(
        [grant for grant in grants if (grant.uid, grant.request.job) in ours], favoured & ours
    )


def eligible(
    ready: Sequence[Request],
    preparing: Sequence[Request],
    snapshot: LedgerSnapshot,
    gpu_states: Sequence[GpuState],
) -> list[Request]:
    """Return the ready requests that may compete for GPUs now.

    A ready job overtakes an earlier one that is being prepared only if there is room for both. Jobs
    being prepared are not published, so no GPU idles through a build.
    """
    first = min((request.ticket for request in preparing), default=float("inf"))
    if all(request.ticket < first for request in ready):
        return list(ready)
    queue = own_queue([*ready, *preparing], 0)
    alone = own_schedule(snapshot._replace(queues=[]), gpu_states, queue)
    room = Counter(grant.request.job for grant in alone.grants)
    return [
        request if request.ticket < first else request._replace(copies=room[request.job])
        for request in ready
        if request.ticket < first or room[request.job]
    ]


def being_prepared(root: Root, waitlist: Waitlist) -> list[Request]:
    """Return the GPU requests of the jobs that a supervisor is still preparing."""
    requests = []
    for request in waitlist.requests(PREPARING):
        try:
            lock = Job.open(root, request.job).task.supervisor
        except FerryError:
            waitlist.remove(request.job)
            continue
        if request.number and (lock.is_held() or time.time() - request.ticket < 2):
            requests.append(request)
    return requests


def take_lease(ledger: Ledger, grant: Grant, gpu_states: Sequence[GpuState]) -> Lease | None:
    return ledger.try_lease(grant.request, [gpu for gpu in gpu_states if gpu.uuid in grant.gpus])


def take_at_once(
    root: Root, waitlist: Waitlist, request: Request, snapshot: LedgerSnapshot, gpus: Sequence[Gpu]
) -> Lease | None:
    """Lease GPUs without a dispatcher, which is fair only while nobody is waiting."""
    if snapshot.queues or waitlist.has_parked_jobs():
        return None
    gpu_states = occupancy.gpu_states(gpus, snapshot)
    earlier = [other for other in being_prepared(root, waitlist) if other.ticket < request.ticket]
    queue = own_queue([*earlier, request], request.ticket)
    grants = own_schedule(snapshot, gpu_states, queue).grants
    grant = next((grant for grant in grants if grant.request.job == request.job), None)
    return take_lease(Ledger(), grant, gpu_states) if grant else None


def outlook(
    waitlist: Waitlist, request: Request, snapshot: LedgerSnapshot, gpus: Sequence[Gpu]
) -> Json:
    """Say whether a job submitted now would start, and how many jobs would be ahead of it."""
    gpu_states, now = occupancy.gpu_states(gpus, snapshot), time.time()
    published = {r.job for queue in snapshot.queues for r in queue.requests}
    listed = {r.job: r for stage in (PREPARING, PARKED) for r in waitlist.requests(stage)}
    unpublished = [other for other in listed.values() if other.job not in published]
    recent = [other for other in unpublished if other.number and now - other.ticket < 3600]
    queue = own_queue([*recent, request], now)
    ahead = 0
    for uid, other in rule.start_order(snapshot.with_queue(queue), gpu_states):
        if (uid, other.job) == (os.geteuid(), request.job):
            break
        ahead += bool(set(other.candidates) & set(request.candidates))
    usable = rule.usable_for(request, queue.uid, snapshot, gpu_states, now)
    grants = own_schedule(snapshot, gpu_states, queue).grants
    leased = {uuid for lease in snapshot.leases for uuid in lease.gpus or ()}
    return {
        "starts_now": any(grant.request.job == request.job for grant in grants),
        "ahead": ahead,
        "is_stalled": len(usable) < request.number,  # it could not start even if every lease ended
        "gpus": len(usable),
        "free_gpus": sum(gpu.uuid not in leased for gpu in usable),
    }
