"""Waiting for free GPUs, and taking them."""

from __future__ import annotations

import os
import time
from typing import Callable, Sequence

from gpuferry.agent.errors import FerryError
from gpuferry.agent.gpus import usage
from gpuferry.agent.gpus.ledger import Holding, Lease, Ledger
from gpuferry.agent.gpus.model import Gpu, GpuRequest, Report
from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.naming import host_name
from gpuferry.agent.quantities import count_of

_LEDGER_POLL_S = 0.2
_DRIVER_POLL_S = 3  # only the driver shows work that was started without ferry
_FAULT_PATIENCE_S = 60


def acquire(
    request: GpuRequest,
    job_id: str,
    pause: Callable[[float], None],
    on_wait: Callable[[str], None],
) -> tuple[Lease, list[Gpu]]:
    """Take all the GPUs of `request`, or none, for as long as it takes. `pause` may raise."""
    ledger, ticket = Ledger(), time.time()
    last_sound_reading = time.monotonic()
    while True:
        holdings = ledger.holdings()
        report = _read(pause)  # after the ledger, so it shows what a lapsed lease left running
        candidates = request.candidates(report.gpus)
        if len(candidates) < request.number:
            problem = report.fault or f"only {len(candidates)} of them can be used"
            if time.monotonic() - last_sound_reading > _FAULT_PATIENCE_S:
                raise FerryError(f"the GPUs of {host_name()} have failed: {problem}")
            on_wait(f"waiting for the GPUs to recover: {problem}")
            pause(_DRIVER_POLL_S)
            continue
        last_sound_reading = time.monotonic()
        occupants = {gpu.uuid: _occupant(gpu, holdings) for gpu in candidates}
        free = [gpu for gpu in candidates if not occupants[gpu.uuid]]
        if len(free) < request.number:
            taken = ", ".join(
                f"GPU {gpu.id} {who}" for gpu in candidates if (who := occupants[gpu.uuid])
            )
            on_wait(f"waiting for {count_of(request.number, 'GPU')}: {taken}")
            _wait_for_change(ledger, holdings, pause)
            continue
        chosen = request.choose(free)
        if lease := ledger.try_lease(job_id, [gpu.uuid for gpu in chosen], ticket):
            return lease, chosen
        pause(
            os.urandom(1)[0] / 255 * _LEDGER_POLL_S
        )  # rivals that both withdrew must not meet again


def _read(pause: Callable[[float], None]) -> Report:
    reading = Reading()
    try:
        while (report := reading.poll(wait_s=0.1)) is None:
            pause(0)
        return report
    finally:
        reading.abandon()


def _wait_for_change(
    ledger: Ledger, holdings: Sequence[Holding], pause: Callable[[float], None]
) -> None:
    deadline = time.monotonic() + _DRIVER_POLL_S
    while time.monotonic() < deadline and ledger.holdings() == holdings:
        pause(_LEDGER_POLL_S)


def _occupant(gpu: Gpu, holdings: Sequence[Holding]) -> str | None:
    if holders := usage.holders(gpu, holdings):
        return f"is held by {' and '.join(holders)}"
    if gpu.is_busy:
        pids = "".join(f" (process {pid})" for pid in gpu.computing_pids[:1])
        users = " and ".join(usage.computing_users(gpu)) or "someone"
        return f"is used by {users} outside ferry{pids}"
    return None
