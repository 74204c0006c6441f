"""What jobs find on the machines that an engine gives them, and later jobs are planned from.

sightings/KIND-MODEL.json   for each kind of machine that a plan names, and each model of GPU
"""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

from gpuferry.agent import facts, files, records
from gpuferry.agent.commands import agent_command
from gpuferry.agent.errors import FerryError
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.gpus.model import remedy_for, restrict
from gpuferry.agent.jobs import Job
from gpuferry.agent.naming import host_name
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root


def given_gpus(job: Job, devices: Sequence[str] | None = None) -> list[Json]:
    """Those that the engine has named; else those that show. Too few never mean a CPU run."""
    wanted = job.plan.gpus.number
    found = facts.gather() if wanted else facts.without_gpus()
    named = found.gpus if devices is None else restrict(found.gpus, ",".join(devices))
    gpus = [gpu for gpu in named if not gpu.hidden][:wanted]
    if fault := found.gpu_fault or next((gpu.fault for gpu in gpus if gpu.fault), None):
        raise FerryError(f"the GPU of {host_name()} cannot be used: {fault}", remedy_for(fault))
    if len(gpus) < wanted:
        raise FerryError(
            f"the NVIDIA driver on {host_name()} shows {len(gpus)} of the job's {wanted} GPUs",
            "ferry doctor; in a pod, the cluster may need a runtimeClassName, which `patch` sets",
        )
    with suppress(OSError):
        _record(job, found._replace(gpus=gpus[:1], network=None))
    return [gpu.in_brief() for gpu in gpus]


def facts_with(root: Root, **about_engine: object) -> Json:
    """This machine's, with those of the engine's by their kind."""
    seen: dict[str, list[Json]] = {}
    for name in sorted(files.names_in(root.sightings)):
        if record := records.read(root.sightings / name):
            seen.setdefault(record["kind"], []).append(record["facts"])
    # By whichever Python the machine has.
    checkup = ["python3", *agent_command("checkup", str(root.path))[1:]]
    return facts.of_cluster({"seen": seen, "checkup": checkup, **about_engine})


def _record(job: Job, found: HostFacts) -> None:
    assert job.plan.engine
    kind, models = job.plan.engine.machines, [gpu.name for gpu in found.gpus]
    found = found._replace(gpus=[gpu._replace(id=0, uuid="") for gpu in found.gpus])
    path = job.root.sightings / f"{files.digest_of(repr((kind, models)).encode())[:20]}.json"
    if (record := {"kind": kind, "facts": records.to_json(found)}) != records.read(path):
        files.private_folder(path.parent)
        records.write(path, record)
