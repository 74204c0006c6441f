"""Gathers a machine's facts, and records those of nodes that only jobs can see."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import HostFacts, glibc_version, network_identity
from gpuferry.core.model.gpu import remedy_for, restrict
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json, to_json
from gpuferry.core.system.this_agent import agent_command, host_name

_SLURM_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/usr/local/etc/slurm.conf",
)


def gather() -> HostFacts:
    report = read_gpus()
    configurations = (os.environ.get("SLURM_CONF", ""), *_SLURM_CONFIGURATIONS)
    return without_gpus()._replace(
        gpus=[
            gpu._replace(memory_used_mib=None, load_percent=None, processes=())
            for gpu in report.gpus
        ],
        driver=report.driver,
        gpu_fault=report.fault,
        slurm_login="SLURM_JOB_ID" not in os.environ and any(map(os.path.exists, configurations)),
        network=network_identity(),
    )


def without_gpus() -> HostFacts:
    return HostFacts(os.uname().machine, glibc_version(), "{}.{}.{}".format(*sys.version_info))


def of_cluster(cluster: Json) -> Json:
    """Return the facts of a machine whose jobs run on the nodes of a cluster."""
    record: Json = to_json(without_gpus()._replace(cluster=cluster))
    return record


def given_gpus(job: Job, devices: Sequence[str] | None = None) -> list[Json]:
    """Return the GPUs that Kubernetes or Spark gave a job. Raise rather than run on the CPU."""
    wanted = job.plan.gpus.number
    found = inspect(job, devices)
    found = found._replace(gpus=found.gpus[:wanted])
    if fault := fault_of(found):
        raise FerryError(f"the GPU of {host_name()} cannot be used: {fault}", remedy_for(fault))
    if len(found.gpus) < wanted:
        raise FerryError(
            f"the NVIDIA driver on {host_name()} shows {len(found.gpus)} of the job's "
            f"{wanted} GPUs",
            "ferry doctor; in a pod, the cluster may need a runtimeClassName, which `patch` sets",
        )
    kind, first = job.plan.engine_request.machines, found.gpus[:1]
    name = files.digest_of(repr((kind, [gpu.name for gpu in first])).encode())[:20]
    NodeFacts(job.root.node_facts, "kind").record(name, kind, found._replace(gpus=first))
    return [gpu.in_brief() for gpu in found.gpus]


def inspect(
    job: Job, devices: Sequence[str] | None = None, *, may_have_gpus: bool = False
) -> HostFacts:
    """Return this node's facts, with only the GPUs in `devices`, or else all visible GPUs."""
    found = gather() if job.plan.gpus.number or may_have_gpus else without_gpus()
    named = found.gpus if devices is None else restrict(found.gpus, ",".join(devices))
    return found._replace(gpus=[gpu for gpu in named if not gpu.hidden])


def fault_of(facts: HostFacts) -> str | None:
    return facts.gpu_fault or next((gpu.fault for gpu in facts.gpus if gpu.fault), None)


def facts_with(root: Root, **about_engine: object) -> Json:
    """Return this machine's facts, with those recorded of Kubernetes' or Spark's nodes."""
    # A node may lack this machine's Python, so the checkup uses the `python3` on its PATH.
    checkup = ["python3", *agent_command("checkup", str(root.path))[1:]]
    seen = NodeFacts(root.node_facts, "kind").read()
    return of_cluster({"seen": seen, "checkup": checkup, **about_engine})


class NodeFacts:
    """What jobs have found on a scheduler's nodes, by kind of node. Later jobs are planned from it.

    Each file holds one node's facts, and its kind under the key `label`.
    """

    def __init__(self, folder: Path, label: str) -> None:
        self._folder = folder
        self._label = label

    def read(self) -> dict[str, list[Json]]:
        by_kind: dict[str, list[Json]] = {}
        for name in sorted(files.names_in(self._folder)):
            if record := records.read(self._folder / name):
                by_kind.setdefault(record[self._label], []).append(record["facts"])
        return by_kind

    def record(self, name: str, kind: str, facts: HostFacts) -> None:
        """Overwrite a file's facts, but keep all its GPU models: a kind can have several."""
        path = self._folder / f"{name}.json"
        with suppress(OSError):
            earlier = records.read(path)
            gpus = [*(HostFacts.from_json(earlier["facts"]).gpus if earlier else ()), *facts.gpus]
            models = {g.name: g._replace(id=0, uuid="", bus=None, is_numbered=False) for g in gpus}
            facts = facts._replace(gpus=list(models.values()), network=None)
            if (record := {self._label: kind, "facts": to_json(facts)}) != earlier:
                files.private_folder(self._folder)
                records.write(path, record)
