"""Who is on each GPU, by the ledger and by the driver."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import entries, rule
from gpuferry.agent.queue.ledger import Ledger, user_name
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import owner_of
from gpuferry.core.system.quantities import count_of, format_duration
from gpuferry.core.system.records import Json

_MOST_NAMED = 4


def cards(gpus: Sequence[Gpu], board: LedgerSnapshot) -> list[GpuState]:
    return [
        GpuState(
            gpu.uuid,
            gpu.nominal_mib,
            gpu.memory_used_mib or 0,
            _is_taken_outside(gpu, board),
            draws_desktop=len(gpu.processes) > len(gpu.computing_pids),
        )
        for gpu in gpus
        if not gpu.fault
    ]


def occupant(gpu: Gpu, board: LedgerSnapshot) -> str | None:
    """Who is on it now, in words that follow its name."""
    holdings = [holding for holding in board.holdings if holding.covers(gpu.uuid)]
    if holdings and not _is_taken_outside(gpu, board):
        verb = "shared" if all(holding.share_mib for holding in holdings) else "held"
        return f"is {verb} by {' and '.join(_holders(gpu, board))}"
    if gpu.is_busy:
        process = "".join(f" ({_describe(pid)})" for pid in gpu.computing_pids[:1])
        return (
            f"is used by {' and '.join(_computing_users(gpu)) or 'someone'} outside ferry{process}"
        )
    return None


def why_waiting(want: Request, gpus: Sequence[Gpu], board: LedgerSnapshot) -> str:
    now, obstacles = time.time(), []
    for gpu in (gpu for gpu in gpus if gpu.uuid in want.candidates):
        booked = rule.reservation_in_the_way(board, gpu.uuid, os.geteuid(), want.limit_s, now)
        if booked and booked.start <= now:
            words = (
                f"is reserved by {user_name(booked.uid)} for another {_roughly(booked.end - now)}"
            )
        elif booked:
            holder, lead = user_name(booked.uid), _roughly(booked.start - now)
            words = f"is reserved by {holder} in {lead}, which is within the job's --time"
        else:
            words = "is broken" if gpu.fault else occupant(gpu, board) or ""
        obstacles += [f"GPU {gpu.id} {words}"] * bool(words)
    if len(want.candidates) - len(obstacles) >= want.number:
        obstacles.append("the free ones are kept for jobs ahead of it")
    elif len(obstacles) > _MOST_NAMED:
        obstacles[_MOST_NAMED:] = [f"and {len(obstacles) - _MOST_NAMED} more are taken"]
    wanted = count_of(want.number, "GPU")
    share = f"{want.share_mib / 1024:.3g}G of " if want.share_mib else ""
    return f"waiting for {share}{wanted}: {', '.join(obstacles)}"


def overview() -> list[Json]:
    board, report, now = Ledger().board(), read_gpus(), time.time()
    if report.fault:
        raise FerryError(f"its GPUs cannot be read: {report.fault}")
    rows = []
    for gpu in report.gpus:
        booked = next((r for r in board.reservations if r.overlaps([gpu.uuid], now, now)), None)
        idle = "reserved" if booked else "free"
        rows.append(
            {
                "index": gpu.id,
                "uuid": gpu.uuid,
                "name": gpu.name,
                "memory_total_mib": gpu.memory_total_mib,
                "memory_used_mib": gpu.memory_used_mib,
                "load_percent": gpu.load_percent,
                "capability": gpu.capability,
                "users": sorted({*_holders(gpu, board), *_computing_users(gpu)}),
                "state": "broken" if gpu.fault else "busy" if occupant(gpu, board) else idle,
                "fault": gpu.fault,
                "reserved_by": booked and user_name(booked.uid),
            }
        )
    return rows


def queue() -> list[Json]:
    rows: list[Json] = [
        {
            "user": user_name(waiter.uid),
            "mine": waiter.uid == os.geteuid(),
            "job": entries.printable(want.job),
            "gpus": want.number,
            "trials": want.copies,
            "since": want.ticket,
        }
        for waiter in Ledger().board().waiters
        for want in waiter.wants
    ]
    return sorted(rows, key=lambda row: row["since"])


def others_on(gpu: Gpu, board: LedgerSnapshot, uid: int) -> bool:
    """Whether anyone but `uid` is using it."""
    holders = board.holders_of(gpu.uuid)
    users = holders | set(map(owner_of, gpu.computing_pids))
    return bool(users - {uid}) or (gpu.is_busy and not users)


def _is_taken_outside(gpu: Gpu, board: LedgerSnapshot) -> bool:
    """A leased GPU is, only if a user with no lease on it is seen there."""
    holders = board.holders_of(gpu.uuid)
    if not holders:
        return gpu.is_busy
    return bool(set(map(owner_of, gpu.computing_pids)) - {None, *holders})


def _holders(gpu: Gpu, board: LedgerSnapshot) -> list[str]:
    return sorted({user_name(h.uid) for h in board.holdings if h.covers(gpu.uuid)})


def _computing_users(gpu: Gpu) -> list[str]:
    return sorted({user_name(uid) for uid in map(owner_of, gpu.computing_pids) if uid is not None})


def _describe(pid: int) -> str:
    with suppress(OSError):
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace")[:-1]
        return f"process {pid}, {entries.printable(name)}"
    return f"process {pid}"


def _roughly(seconds: float) -> str:
    """In steps, so that a reason does not change with every look."""
    step_s = 60 if seconds < 600 else 600 if seconds < 7200 else 3600
    return format_duration(max(round(seconds / step_s), 1) * step_s)
