"""Makes, lists and releases reservations of GPUs. Times are by the host's clock."""

from __future__ import annotations

import os
import time
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import occupancy
from gpuferry.agent.queue.ledger import HORIZON_S, Ledger, printable, user_name
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Reservation
from gpuferry.core.model.gpu import Gpu, GpuRequest
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_TRIES = 5


def reserve(
    name: str,
    request: Json,
    start: float | None,
    length_s: float,
    note: str,
    not_after: float | None = None,
) -> Json:
    """Reserve GPUs. If there is no room, return the reservations in the way and the next slot."""
    ledger, wanted = Ledger(), records.from_json(GpuRequest, request)
    gpus = _read_gpus(wanted.ignored)
    candidates = wanted.candidates(gpus)
    if len(candidates) < wanted.number:
        raise FerryError(f"the GPUs of {host_name()} cannot be read", "ferry gpus")
    for _ in range(_TRIES):
        snapshot, now = ledger.snapshot(), time.time()
        # An earlier call, whose reply was lost, may have made the reservation already.
        if made := next((r for r in snapshot.reservations if r[:2] == (name, os.geteuid())), None):
            return {"made": _describe(made, gpus, snapshot)}
        if not_after and now > not_after:
            raise FerryError(f"the request reached {host_name()} too late, so nothing is booked")
        begin = max(start or now, now)
        end = begin + length_s
        if end > now + HORIZON_S:
            raise FerryError(
                f"a reservation must end within {format_duration(HORIZON_S)}, "
                f"because hosts delete old files from {ledger.top}",
                "a shorter --for or an earlier --at, and reserve again later",
            )
        free = _unreserved(candidates, snapshot, begin, length_s)
        if len(free) < wanted.number:
            uuids = [gpu.uuid for gpu in candidates]
            rivals = (r for r in snapshot.reservations if r.overlaps(uuids, begin, end))
            return {
                "rivals": [_describe(rival, gpus, snapshot) for rival in rivals],
                "next_slot": _next_slot(candidates, wanted.number, snapshot, begin, length_s),
            }
        free.sort(key=lambda gpu: occupancy.others_on(gpu, snapshot, os.geteuid()))
        uuids = [gpu.uuid for gpu in free[: wanted.number]]
        made = Reservation(name, os.geteuid(), uuids, begin, end, printable(note))
        if ledger.try_reserve(made):
            return {"made": _describe(made, gpus, snapshot)}
    raise FerryError(f"could not record the reservation in {ledger.top} on {host_name()}")


def listing(ignored: Sequence[str]) -> list[Json]:
    snapshot = Ledger().snapshot()
    gpus = _read_gpus(ignored) if snapshot.reservations else ()
    by_start = sorted(snapshot.reservations, key=lambda reservation: reservation.start)
    return [_describe(reservation, gpus, snapshot) for reservation in by_start]


def release(reservation_id: str) -> None:
    ledger = Ledger()
    for reservation in ledger.snapshot().reservations:
        if reservation.id == reservation_id and reservation.uid == os.geteuid():
            ledger.unreserve(reservation.id)


def _read_gpus(ignored: Sequence[str]) -> list[Gpu]:
    return [gpu.ignoring(ignored) for gpu in read_gpus().gpus]


def _unreserved(
    gpus: Sequence[Gpu], snapshot: LedgerSnapshot, start: float, length_s: float
) -> list[Gpu]:
    return [
        gpu
        for gpu in gpus
        if not any(r.overlaps([gpu.uuid], start, start + length_s) for r in snapshot.reservations)
    ]


def _next_slot(
    candidates: Sequence[Gpu], number: int, snapshot: LedgerSnapshot, start: float, length_s: float
) -> float | None:
    # Round up to whole minutes, since those are what users type.
    ends = sorted(-(-r.end // 60) * 60 for r in snapshot.reservations if r.end > start)
    slots = (end for end in ends if len(_unreserved(candidates, snapshot, end, length_s)) >= number)
    return next((end for end in slots if end + length_s <= time.time() + HORIZON_S), None)


def _describe(reservation: Reservation, gpus: Sequence[Gpu], snapshot: LedgerSnapshot) -> Json:
    own = [gpu for gpu in gpus if gpu.uuid in reservation.gpus]
    is_active = reservation.start <= time.time()
    return {
        "id": reservation.id,
        "user": user_name(reservation.uid),
        "mine": reservation.uid == os.geteuid(),
        "gpus": [gpu.in_brief() for gpu in own],
        "uuids": list(reservation.gpus),  # unlike `gpus`, known even if the driver is broken
        "from": reservation.start,
        "until": reservation.end,
        "active": is_active,
        "note": reservation.note,
        "in_the_way": [
            f"GPU {gpu.id} {occupancy.occupant(gpu, snapshot)}"
            for gpu in own
            if is_active and occupancy.others_on(gpu, snapshot, reservation.uid)
        ],
    }
