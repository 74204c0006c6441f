"""Works out who is using each GPU, from the ledger and the driver."""

from __future__ import annotations

import os
import time
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import rule
from gpuferry.agent.queue.ledger import Ledger, printable, user_name
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.core.model.gpu import Gpu, GpuProcess
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import owner_of
from gpuferry.core.system.quantities import count_of, format_duration
from gpuferry.core.system.records import Json

_MAX_NAMED = 4
_UNNAMED = ""  # the name for work that `ignore-processes` can never match


def gpu_states(gpus: Sequence[Gpu], snapshot: LedgerSnapshot) -> list[GpuState]:
    return [
        GpuState(
            gpu.uuid,
            gpu.nominal_mib,
            gpu.memory_used_mib or 0,
            _outsiders(gpu, snapshot),
            draws_desktop=len(gpu.processes) > len(gpu.work),
        )
        for gpu in gpus
        if not gpu.fault
    ]


def occupant(gpu: Gpu, snapshot: LedgerSnapshot) -> str | None:
    """Say who is using the GPU, in words that follow its name: "is held by ada"."""
    leases = snapshot.leases_on(gpu.uuid)
    if leases and not _outsiders(gpu, snapshot):
        verb = "shared" if all(lease.share_mib for lease in leases) else "held"
        return f"is {verb} by {' and '.join(_holders(gpu, snapshot))}"
    if work := _work_outside(gpu, snapshot):
        users = " and ".join(_users(work)) or "someone"
        by_name = {process.name: process for process in reversed(work)}
        named = "; ".join(_describe(by_name[name]) for name in sorted(by_name)[:_MAX_NAMED])
        return f"is used by {users} outside ferry ({named})"
    if gpu.has_unlisted_work:
        sign = (
            "is under load from" if gpu.shares_memory else f"has {gpu.unlisted_mib >> 10}G taken by"
        )
        return f"{sign} a process that the driver does not list, such as a container's"
    return None


def why_waiting(request: Request, gpus: Sequence[Gpu], snapshot: LedgerSnapshot) -> str:
    uid, now, obstacles = os.geteuid(), time.time(), []
    too_full = {gpu.uuid for gpu in gpu_states(gpus, snapshot) if gpu.is_too_full_for(request)}
    for gpu in (gpu.ignoring(request.ignored) for gpu in gpus if gpu.uuid in request.candidates):
        reserved = rule.reservation_in_the_way(snapshot, gpu.uuid, uid, request.limit_s, now)
        if reserved and reserved.start <= now:
            holder, left = user_name(reserved.uid), _roughly(reserved.end - now)
            words = f"is reserved by {holder} for another {left}"
        elif reserved:
            holder, lead = user_name(reserved.uid), _roughly(reserved.start - now)
            words = f"is reserved by {holder} in {lead}, which is within the job's --time"
        else:
            words = "is broken" if gpu.fault else occupant(gpu, snapshot) or ""
        if not words and gpu.uuid in too_full:
            words = "has too little memory left beside the processes that you ignore"
        if words:
            obstacles.append(f"GPU {gpu.id} {words}")
    if len(request.candidates) - len(obstacles) >= request.number:
        obstacles.append("the free ones are kept for jobs ahead of it")
    elif len(obstacles) > _MAX_NAMED:
        obstacles[_MAX_NAMED:] = [f"and {len(obstacles) - _MAX_NAMED} more are taken"]
    wanted = count_of(request.number, "GPU")
    share = f"{request.share_mib / 1024:.3g}G of " if request.share_mib else ""
    return f"waiting for {share}{wanted}: {', '.join(obstacles)}"


def overview(ignored: Sequence[str]) -> list[Json]:
    """Return a row for each GPU, for `ferry gpus`."""
    snapshot, report, now = Ledger().snapshot(), read_gpus(), time.time()
    if report.fault:
        raise FerryError(f"its GPUs cannot be read: {report.fault}")
    rows = []
    for gpu in (gpu.ignoring(ignored) for gpu in report.gpus):
        reserved = next(
            (r for r in snapshot.reservations if r.overlaps([gpu.uuid], now, now)), None
        )
        idle = "reserved" if reserved else "free"
        rows.append(
            {
                "index": gpu.id,
                "uuid": gpu.uuid,
                "name": gpu.name,
                "memory_total_mib": gpu.memory_total_mib,
                "memory_used_mib": gpu.memory_used_mib,
                "load_percent": gpu.load_percent,
                "capability": gpu.capability,
                "users": sorted({*_holders(gpu, snapshot), *_users(gpu.work)}),
                "state": "broken" if gpu.fault else "busy" if occupant(gpu, snapshot) else idle,
                "fault": gpu.fault,
                "reserved_by": reserved and user_name(reserved.uid),
            }
        )
    return rows


def waiting_jobs() -> list[Json]:
    """Return a row for each waiting job of every user, oldest first."""
    rows: list[Json] = [
        {
            "user": user_name(queue.uid),
            "mine": queue.uid == os.geteuid(),
            "job": request.job,
            "gpus": request.number,
            "trials": request.copies,
            "since": request.ticket,
        }
        for queue in Ledger().snapshot().queues
        for request in queue.requests
    ]
    return sorted(rows, key=lambda row: row["since"])


def others_on(gpu: Gpu, snapshot: LedgerSnapshot, uid: int) -> bool:
    """Say whether anyone but `uid` is using the GPU."""
    holders = snapshot.holders_of(gpu.uuid)
    users = holders | {owner_of(process.pid) for process in gpu.work}
    return bool(users - {uid}) or (gpu.is_busy and not users)


def _work_outside(gpu: Gpu, snapshot: LedgerSnapshot) -> list[GpuProcess]:
    """Return the GPU's work outside ferry. If it is leased, only a non-holder's work counts."""
    holders = snapshot.holders_of(gpu.uuid)
    return [p for p in gpu.work if not holders or owner_of(p.pid) not in (None, *holders)]


def _outsiders(gpu: Gpu, snapshot: LedgerSnapshot) -> frozenset[str]:
    """Return the names that a job would have to ignore in order to find the GPU free."""
    names = {_UNNAMED if gpu.is_exclusive else p.name for p in _work_outside(gpu, snapshot)}
    if gpu.has_unlisted_work and not snapshot.leases_on(gpu.uuid):
        names.add(_UNNAMED)
    return frozenset(names)


def _holders(gpu: Gpu, snapshot: LedgerSnapshot) -> list[str]:
    return sorted({user_name(uid) for uid in snapshot.holders_of(gpu.uuid)})


def _users(processes: Sequence[GpuProcess]) -> list[str]:
    owners = {owner_of(process.pid) for process in processes}
    return sorted(user_name(uid) for uid in owners if uid is not None)


def _describe(process: GpuProcess) -> str:
    return f"process {process.pid}" + (f", {printable(process.name)}" if process.name else "")


def _roughly(seconds: float) -> str:
    """Format a duration in coarse steps, so that a job's reason does not change at every poll."""
    step_s = 60 if seconds < 600 else 600 if seconds < 7200 else 3600
    return format_duration(max(round(seconds / step_s), 1) * step_s)
