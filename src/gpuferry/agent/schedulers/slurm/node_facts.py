"""What a job finds on its node, which the login node has no way to know."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable

from gpuferry.agent.run.allocation import NodeFault
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.slurm import site
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import hostlist
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import remedy_for
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json


def examine(job: Job, note: Callable[[str], None]) -> list[Json]:
    """The GPUs that Slurm has given the job. Corrects the record from which jobs are planned."""
    plan, variables = job.plan, os.environ
    where = f"Slurm job {variables['SLURM_JOB_ID']} runs on {variables['SLURM_JOB_NODELIST']}"
    found = node_facts.gather() if plan.gpus.number else node_facts.without_gpus()
    found = found._replace(gpus=[gpu for gpu in found.gpus if not gpu.hidden])
    if fault := found.gpu_fault or next((gpu.fault for gpu in found.gpus if gpu.fault), None):
        raise NodeFault(
            f"the GPU that Slurm gave the job on {host_name()} cannot be used: {fault}",
            f"--sbatch=--exclude={host_name()}, and {remedy_for(fault)}",
        )
    with suppress(OSError):
        _record(job, found)
    if plan.driver and found.driver not in (None, plan.driver) and plan.frameworks:
        note(
            f"warning: the job was planned for driver {plan.driver}, and {host_name()} has "
            f"{found.driver}; the next one is planned for that"
        )
    gpus: list[Json] = [{"index": g.id, "uuid": g.uuid, "name": g.name} for g in found.gpus]
    if plan.gpus.number and not gpus:
        note(f"warning: {host_name()} shows no NVIDIA driver")
        devices = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
        gpus = [_unread_gpu(device, plan.gpus.model) for device in devices]
    note(where + "".join(f", GPU {gpu['index']} ({gpu['name']})" for gpu in gpus))
    return gpus


def as_cuda_names_them(gpus: list[Json]) -> list[Json]:
    """For dealing them out to the tasks of a node."""
    devices = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    if len(devices) != len(gpus):
        return gpus
    return [{**gpu, "device": device} for gpu, device in zip(gpus, devices)]


def _record(job: Job, found: HostFacts) -> None:
    """Under the one of the expected keys that fits this node, if that is clear."""
    keys = {
        key
        for key, partition, nodes in job.plan.slurm_request.places
        if partition in ("", os.environ["SLURM_JOB_PARTITION"])
        and (not nodes or host_name() in hostlist.expand(nodes))
    }
    if len(keys) == 1:
        site.record_sighting(job.root, job.plan.slurm_request.site, keys.pop(), found)


def _unread_gpu(device: str, model: str | None) -> Json:
    index, uuid = (int(device), None) if device.isdigit() else (None, device)
    return {"index": index, "uuid": uuid, "name": model or "GPU"}
