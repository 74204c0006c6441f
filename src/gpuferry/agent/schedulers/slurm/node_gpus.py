"""Finds the GPUs that Slurm has given a job on this node."""

from __future__ import annotations

import os
from typing import Callable

from gpuferry.agent.run.runner import NodeFault
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.slurm import site
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import Gpu, GpuRequest, remedy_for
from gpuferry.core.model.slurm import expand_hostlist
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name


def examine(job: Job, note: Callable[[str], None]) -> list[Json]:
    """Return the job's GPUs, and update the facts from which later jobs are planned."""
    plan, variables = job.plan, os.environ
    where = f"Slurm job {variables['SLURM_JOB_ID']} runs on {variables['SLURM_JOB_NODELIST']}"
    batch = plan.slurm_request
    found = node_facts.inspect(job, may_have_gpus=batch.keeps_all_gpus)
    if fault := node_facts.fault_of(found):
        raise NodeFault(
            f"the GPU that Slurm gave the job on {host_name()} cannot be used: {fault}",
            f"--sbatch=--exclude={host_name()}, and {remedy_for(fault)}",
        )
    _record(job, found)
    if plan.driver and found.driver not in (None, plan.driver) and plan.frameworks:
        note(
            f"warning: the job was planned for driver {plan.driver}, and {host_name()} has "
            f"{found.driver}; the next one is planned for that"
        )
    if batch.picks_gpus:
        found = found._replace(gpus=_pick(plan.gpus, found))
    if plan.gpus.number and not found.gpus:
        note(f"warning: {host_name()} shows no NVIDIA driver")
    gpus, named = [gpu.in_brief() for gpu in found.gpus], named_by_slurm(plan.gpus.model)
    if plan.gpus.number and named and len(named) != len(gpus) and not batch.picks_gpus:
        gpus = named  # Slurm's choice is final
    note(where + "".join(f", GPU {gpu['index']} ({gpu['name']})" for gpu in gpus))
    return gpus


def named_by_slurm(model: str | None = None) -> list[Json]:
    """Return the job's GPUs as far as Slurm's CUDA_VISIBLE_DEVICES tells, without the driver."""
    devices = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [_unread_gpu(device, model) for device in devices]


def _pick(wanted: GpuRequest, found: HostFacts) -> list[Gpu]:
    """Return the GPUs for a job that has its whole node. Raise rather than run with fewer."""
    fitting = wanted.candidates(found.gpus)
    if len(fitting) < wanted.number:
        asked = count_of(wanted.number, f"{wanted.model or ''} GPU".strip())
        names = ", ".join(gpu.name for gpu in found.gpus) or "it shows no NVIDIA GPU"
        raise FerryError(
            f"the job needs {asked}, and {host_name()} has {len(fitting)} of them ({names})",
            "another --partition, or --gpus that fit these",
        )
    return fitting[: wanted.number]


def _record(job: Job, found: HostFacts) -> None:
    """Record the facts under this node's kind, or under the job's request if that is unclear."""
    batch = job.plan.slurm_request
    keys = {
        key
        for key, partition, nodes in batch.places
        if partition == os.environ["SLURM_JOB_PARTITION"] and host_name() in expand_hostlist(nodes)
    }
    if len(keys) != 1:
        keys = {key for key, _, nodes in batch.places if not nodes}
    for key in keys:
        site.record_node(job.root, batch.site, key, found)


def _unread_gpu(device: str, model: str | None) -> Json:
    index, uuid = (int(device), None) if device.isdigit() else (None, device)
    return {"index": index, "uuid": uuid, "name": model or "GPU", "device": device}
