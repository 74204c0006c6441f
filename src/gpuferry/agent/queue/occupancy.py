"""Who is using each GPU according to the ledger and the driver, for the rule and for display."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import rule
from gpuferry.agent.queue.ledger import Ledger, printable, user_name
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import owner_of
from gpuferry.core.system.quantities import count_of, format_duration
from gpuferry.core.system.records import Json

_MAX_NAMED = 4


def gpu_states(gpus: Sequence[Gpu], snapshot: LedgerSnapshot) -> list[GpuState]:
    return [
        GpuState(
            gpu.uuid,
            gpu.nominal_mib,
            gpu.memory_used_mib or 0,
            _is_used_outside(gpu, snapshot),
            draws_desktop=len(gpu.processes) > len(gpu.computing_pids),
        )
        for gpu in gpus
        if not gpu.fault
    ]


def occupant(gpu: Gpu, snapshot: LedgerSnapshot) -> str | None:
    """Say who is using the GPU, in words that follow its name: "is held by ada"."""
    leases = snapshot.leases_on(gpu.uuid)
    if leases and not _is_used_outside(gpu, snapshot):
        verb = "shared" if all(lease.share_mib for lease in leases) else "held"
        return f"is {verb} by {' and '.join(_holders(gpu, snapshot))}"
    if gpu.is_busy:
        process = "".join(f" ({_describe(pid)})" for pid in gpu.computing_pids[:1])
        users = " and ".join(_computing_users(gpu)) or "someone"
        return f"is used by {users} outside ferry{process}"
    return None


def why_waiting(request: Request, gpus: Sequence[Gpu], snapshot: LedgerSnapshot) -> str:
    uid, now, obstacles = os.geteuid(), time.time(), []
    for gpu in (gpu for gpu in gpus if gpu.uuid in request.candidates):
        reserved = rule.reservation_in_the_way(snapshot, gpu.uuid, uid, request.limit_s, now)
        if reserved and reserved.start <= now:
            holder, left = user_name(reserved.uid), _roughly(reserved.end - now)
            words = f"is reserved by {holder} for another {left}"
        elif reserved:
            holder, lead = user_name(reserved.uid), _roughly(reserved.start - now)
            words = f"is reserved by {holder} in {lead}, which is within the job's --time"
        else:
            words = "is broken" if gpu.fault else occupant(gpu, snapshot) or ""
        if words:
            obstacles.append(f"GPU {gpu.id} {words}")
    if len(request.candidates) - len(obstacles) >= request.number:
        obstacles.append("the free ones are kept for jobs ahead of it")
    elif len(obstacles) > _MAX_NAMED:
        obstacles[_MAX_NAMED:] = [f"and {len(obstacles) - _MAX_NAMED} more are taken"]
    wanted = count_of(request.number, "GPU")
    share = f"{request.share_mib / 1024:.3g}G of " if request.share_mib else ""
    return f"waiting for {share}{wanted}: {', '.join(obstacles)}"


def overview() -> list[Json]:
    """Return a row for each GPU, for `ferry gpus`."""
    snapshot, report, now = Ledger().snapshot(), read_gpus(), time.time()
    if report.fault:
        raise FerryError(f"its GPUs cannot be read: {report.fault}")
    rows = []
    for gpu in report.gpus:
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
                "users": sorted({*_holders(gpu, snapshot), *_computing_users(gpu)}),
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
    users = holders | set(map(owner_of, gpu.computing_pids))
    return bool(users - {uid}) or (gpu.is_busy and not users)


def _is_used_outside(gpu: Gpu, snapshot: LedgerSnapshot) -> bool:
    """Say whether the GPU runs work outside ferry. If leased, only a non-holder's work counts."""
    holders = snapshot.holders_of(gpu.uuid)
    if not holders:
        return gpu.is_busy
    return bool(set(map(owner_of, gpu.computing_pids)) - {None, *holders})


def _holders(gpu: Gpu, snapshot: LedgerSnapshot) -> list[str]:
    return sorted({user_name(uid) for uid in snapshot.holders_of(gpu.uuid)})


def _computing_users(gpu: Gpu) -> list[str]:
    return sorted({user_name(uid) for uid in map(owner_of, gpu.computing_pids) if uid is not None})


def _describe(pid: int) -> str:
    with suppress(OSError):
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace")[:-1]
        return f"process {pid}, {printable(name)}"
    return f"process {pid}"


def _roughly(seconds: float) -> str:
    """Format a duration in coarse steps, so that a job's reason does not change at every poll."""
    step_s = 60 if seconds < 600 else 600 if seconds < 7200 else 3600
    return format_duration(max(round(seconds / step_s), 1) * step_s)
