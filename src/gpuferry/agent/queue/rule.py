"""The scheduling rule: a pure function of the ledger, the GPUs and the time.

Every user's dispatcher works out the same schedule, and acts on its own part of it.

1. The user who holds the fewest GPUs goes first; among equals, the one who has gone longest
   without getting or giving back a GPU.
2. A user's jobs go in order: none takes a GPU that an earlier one of theirs is waiting for.
3. A job gets all its GPUs or none. While it waits for leases to end, what comes free is kept for
   it, and once that has cost another user a start, it stays first until it is served. Nothing is
   kept for a job that waits for work outside ferry, or for a reservation.
4. A job cannot have a GPU that another user has reserved, now or within the job's time limit.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Iterator, NamedTuple, Sequence

from gpuferry.agent.queue.snapshot import LeaseRecord, LedgerSnapshot, Request, Reservation


class GpuState(NamedTuple):
    """A working GPU, as the driver shows it."""

    uuid: str
    capacity_mib: int
    used_mib: int = 0
    outsiders: frozenset[str] = frozenset()  # the names of work that no lease accounts for
    draws_desktop: bool = False

    def is_too_full_for(self, request: Request) -> bool:
        """Say whether work outside ferry leaves less memory than the share that is asked for."""
        if not (self.outsiders and request.share_mib):
            return False
        return self.used_mib + request.share_mib > self.capacity_mib


class Grant(NamedTuple):
    uid: int
    request: Request
    gpus: Sequence[str]


class Schedule(NamedTuple):
    grants: list[Grant]  # the jobs that may start now
    favoured: set[tuple[int, str]]  # the (uid, job) pairs for which another user's job waits


class _Turns:
    """The waiting jobs in fair-share order, which changes as jobs are served."""

    def __init__(self, snapshot: LedgerSnapshot, gpus: Sequence[GpuState]) -> None:
        self._capacities = {gpu.uuid: gpu.capacity_mib for gpu in gpus}
        self._held: Counter[int] = Counter()  # in thousandths of a GPU, so that ties are exact
        self._since: dict[int, float] = {}
        self._kept_since: dict[int, float] = {}
        self._pending: dict[int, list[Request]] = {}
        for lease in snapshot.leases:
            self._count(lease.uid, lease.gpus or (), lease.share_mib)
        started = {(lease.uid, lease.job) for lease in snapshot.leases}
        for queue in snapshot.queues:
            self._since[queue.uid] = max(queue.since, self._since.get(queue.uid, queue.since))
            if queue.kept_since:
                earlier = self._kept_since.get(queue.uid, math.inf)
                self._kept_since[queue.uid] = min(queue.kept_since, earlier)
            waiting = (r for r in queue.requests if (queue.uid, r.job) not in started)
            self._pending.setdefault(queue.uid, []).extend(r for r in waiting if r.copies > 0)
        for pending in self._pending.values():
            pending.sort(key=lambda request: (request.ticket, request.job), reverse=True)

    def __iter__(self) -> Iterator[tuple[int, Request]]:
        """Yield the next user and request. The caller must answer each with `serve` or `skip`."""
        while waiting := [uid for uid, pending in self._pending.items() if pending]:
            uid = min(waiting, key=self._rank)
            yield uid, self._pending[uid][-1]

    def serve(self, uid: int, uuids: Sequence[str]) -> None:
        request = self._pending[uid].pop()
        if request.copies > 1:
            self._pending[uid].append(request._replace(copies=request.copies - 1))
        self._count(uid, uuids, request.share_mib)
        self._kept_since.pop(uid, None)
        self._since[uid] = max(self._since.values()) + 1

    def skip(self, uid: int) -> None:
        self._pending[uid].pop()

    def _rank(self, uid: int) -> tuple[float, ...]:
        return self._kept_since.get(uid, math.inf), self._held[uid], self._since[uid], uid

    def _count(self, uid: int, uuids: Sequence[str], share_mib: int | None) -> None:
        for uuid in uuids:
            capacity = self._capacities.get(uuid)
            self._held[uid] += 1000 * share_mib // capacity if share_mib and capacity else 1000


def schedule(snapshot: LedgerSnapshot, gpus: Sequence[GpuState], now: float) -> Schedule:
    turns, result = _Turns(snapshot, gpus), Schedule([], set())
    leases = {gpu.uuid: snapshot.leases_on(gpu.uuid) for gpu in gpus}
    kept_for: dict[str, tuple[int, str]] = {}  # the (uid, job) that each GPU is kept for
    kept_from: dict[int, set[str]] = {}  # by user, the GPUs kept for their earlier jobs
    for uid, request in turns:
        own = kept_from.setdefault(uid, set())
        usable = [g for g in usable_for(request, uid, snapshot, gpus, now) if g.uuid not in own]
        with_room = [gpu for gpu in usable if has_room(gpu, leases[gpu.uuid], request.share_mib)]
        free = [gpu for gpu in with_room if gpu.uuid not in kept_for]
        if len(free) >= request.number:
            free.sort(key=lambda gpu: _preference(gpu, snapshot, leases[gpu.uuid], uid, now))
            uuids = [gpu.uuid for gpu in free[: request.number]]
            result.grants.append(Grant(uid, request._replace(copies=1), uuids))
            for uuid in uuids:
                leases[uuid].append(LeaseRecord("", uid, uuids, request.job, request.share_mib))
            turns.serve(uid, uuids)
            continue
        if len(with_room) >= request.number:
            owners = (kept_for[gpu.uuid] for gpu in with_room if gpu.uuid in kept_for)
            result.favoured.update(owner for owner in owners if owner[0] != uid)
        own.update(gpu.uuid for gpu in usable)
        for gpu in usable if len(usable) >= request.number else ():
            kept_for.setdefault(gpu.uuid, (uid, request.job))
        turns.skip(uid)
    return result


def usable_for(
    request: Request, uid: int, snapshot: LedgerSnapshot, gpus: Sequence[GpuState], now: float
) -> list[GpuState]:
    """Return the GPUs that the request could have once their leases had ended."""
    return [
        gpu
        for gpu in gpus
        if gpu.uuid in request.candidates
        and gpu.outsiders.issubset(request.ignored)
        and not gpu.is_too_full_for(request)
        and not reservation_in_the_way(snapshot, gpu.uuid, uid, request.limit_s, now)
    ]


def start_order(
    snapshot: LedgerSnapshot, gpus: Sequence[GpuState]
) -> Iterator[tuple[int, Request]]:
    """Yield the waiting jobs in the order in which they would start if no running one ended."""
    turns = _Turns(snapshot, gpus)
    for uid, request in turns:
        yield uid, request
        turns.serve(uid, request.candidates[: request.number])


def has_room(gpu: GpuState, leases: Sequence[LeaseRecord], share_mib: int | None) -> bool:
    shares = [lease.share_mib for lease in leases if lease.covers(gpu.uuid)]
    if not shares:
        return True
    if share_mib is None or None in shares:
        return False
    return max(sum(filter(None, shares)), gpu.used_mib) + share_mib <= gpu.capacity_mib


def reservation_in_the_way(
    snapshot: LedgerSnapshot, uuid: str, uid: int, limit_s: float | None, now: float
) -> Reservation | None:
    """Return another user's reservation of the GPU that falls within the job's time limit.

    Ferry makes no overlapping reservations, but an entry can be written by hand. A reservation that
    overlaps the user's own is therefore ignored.
    """
    during = [r for r in snapshot.reservations if r.overlaps([uuid], now, now + (limit_s or 0))]
    own = [reservation for reservation in during if reservation.uid == uid]
    return next(
        (r for r in during if not any(r.overlaps([uuid], o.start, o.end) for o in own)), None
    )


def _preference(
    gpu: GpuState, snapshot: LedgerSnapshot, leases: Sequence[LeaseRecord], uid: int, now: float
) -> tuple[float, ...]:
    """Rank a GPU, lowest first: the user's own reserved one, then the fullest, then unreserved."""
    reserved = [r for r in snapshot.reservations if gpu.uuid in r.gpus and r.end > now]
    return (
        not any(r.uid == uid and r.start <= now for r in reserved),
        -sum(lease.share_mib or 0 for lease in leases),
        -min((r.start for r in reserved if r.uid != uid), default=float("inf")),
        bool(gpu.outsiders),
        gpu.draws_desktop,
    )
