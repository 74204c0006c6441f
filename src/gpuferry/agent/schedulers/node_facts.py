"""What planning needs to know about a host. Nothing here changes from minute to minute."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import HostFacts, glibc_version, network_identity
from gpuferry.core.model.gpu import remedy_for, restrict
from gpuferry.core.system import files, records
from gpuferry.core.system.agent_command import agent_command
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json, to_json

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
    """Of a machine whose jobs run on others."""
    record: Json = to_json(without_gpus()._replace(cluster=cluster))
    return record


def given_gpus(job: Job, devices: Sequence[str] | None = None) -> list[Json]:
    """Those that the engine has named; else those that show. Too few never mean a CPU run."""
    wanted = job.plan.gpus.number
    found = gather() if wanted else without_gpus()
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
    return of_cluster({"seen": seen, "checkup": checkup, **about_engine})


def _record(job: Job, found: HostFacts) -> None:
    kind, models = job.plan.engine_request.machines, [gpu.name for gpu in found.gpus]
    found = found._replace(gpus=[gpu._replace(id=0, uuid="") for gpu in found.gpus])
    path = job.root.sightings / f"{files.digest_of(repr((kind, models)).encode())[:20]}.json"
    if (record := {"kind": kind, "facts": records.to_json(found)}) != records.read(path):
        files.private_folder(path.parent)
        records.write(path, record)
