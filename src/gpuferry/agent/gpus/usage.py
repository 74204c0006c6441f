"""Who is on each GPU, by the ledger and by the driver."""

from __future__ import annotations

from typing import Sequence

from gpuferry.agent.errors import FerryError
from gpuferry.agent.gpus.ledger import Holding, Ledger, user_name
from gpuferry.agent.gpus.model import Gpu
from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.processes import owner_of
from gpuferry.agent.records import Json


def holders(gpu: Gpu, holdings: Sequence[Holding]) -> list[str]:
    return sorted({holding.user for holding in holdings if holding.covers(gpu.uuid)})


def computing_users(gpu: Gpu) -> list[str]:
    return sorted({user_name(uid) for uid in map(owner_of, gpu.computing_pids) if uid is not None})


def overview() -> list[Json]:
    holdings, report = Ledger().holdings(), read_gpus()
    if report.fault:
        raise FerryError(f"its GPUs cannot be read: {report.fault}")
    return [
        {
            "index": gpu.id,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "memory_total_mib": gpu.memory_total_mib,
            "memory_used_mib": gpu.memory_used_mib,
            "load_percent": gpu.load_percent,
            "capability": gpu.capability,
            "users": sorted({*holders(gpu, holdings), *computing_users(gpu)}),
            "state": "broken"
            if gpu.fault
            else "busy"
            if gpu.is_busy or holders(gpu, holdings)
            else "free",
            "fault": gpu.fault,
        }
        for gpu in report.gpus
    ]
