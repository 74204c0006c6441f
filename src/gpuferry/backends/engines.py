"""Shared by Kubernetes and Spark: plans for machines whose facts only a job can read."""

import json
from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any

from gpuferry.backends.base import Backend, least_machine
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.plan import Engine
from gpuferry.core.model.topology import Topology
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.plan.options import MACHINE_FIELDS, Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.builds import numbers

_PROBE_S = 120


class EngineBackend(Backend, ABC):
    def reservations(self) -> list[Json]:
        raise FerryError(f"{self.scheduler.title()} allocates GPUs itself, and has no reservations")

    def checkup(self, run_there: Callable[[Sequence[str]], str]) -> list[Any]:
        command = (self.facts().cluster or {})["checkup"]
        findings: list[Any] = json.loads(run_there(command))
        return findings


def placement(spec: Spec, facts: HostFacts, engine: Engine, gpus: GpuRequest) -> Placement:
    """Plan for the oldest machine seen of this kind, or else for the one that runs the agent."""
    records = (facts.cluster or {}).get("seen", {}).get(engine.machines, ())
    seen = [HostFacts.from_json(record) for record in records]
    drivers = [each.driver for each in seen] or [spec.target.driver]
    capabilities = {gpu.capability for each in seen for gpu in each.gpus} or {
        spec.target.capability
    }
    oldest = min(seen or [facts], key=lambda each: numbers(each.glibc or ""))
    machine = least_machine(spec.target.name, oldest, drivers, capabilities, on_gpu=gpus.number > 0)
    probes = {}
    if gpus.number and not machine.driver:
        place = {name: getattr(spec.options, name) for name in MACHINE_FIELDS}
        probe = Options(name="ferry-probe", time=_PROBE_S, **place)._replace(gpus=(gpus.model, 1))
        probes[f"the {gpus.model or ''} GPUs of {spec.target.name}".replace("  ", " ")] = probe
    notes = ["#SBATCH lines count for nothing there"] if spec.program.directives else []
    return Placement(
        facts, oldest, machine, gpus, engine=engine, probes=probes, notes=notes,
        time_limit_s=spec.options.time,
    )  # fmt: skip


def fixed_topology(topology: Topology, job_id: str, engine: str) -> Topology:
    """Return the topology with its nodes named. Raise if it is elastic."""
    if topology.is_elastic:
        raise FerryError(
            f"--nodes cannot be a range: {engine.title()} starts all of a job's nodes together",
            f"--nodes {topology.most_nodes}",
        )
    return topology.with_unplaced_nodes(job_id)
