"""Turns a spec and a host's facts into a plan. It does no I/O, so a dry run shows the real plan."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import Gpu, GpuRequest, remedy_for
from gpuferry.core.model.plan import DEFAULT_GRACE_S, Batch, Console, Engine, Inputs, Plan, Sweep
from gpuferry.core.model.topology import Topology
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json, to_json
from gpuferry.plan import containers
from gpuferry.plan.config import Target
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack import choice
from gpuferry.plan.stack.builds import FrameworkBounds, Machine

_LEAST_DEPTH = 4  # so that `../../runs` stays in the sandbox even for a project in /workspace


class JobRequest(NamedTuple):
    """Everything about a job that does not depend on the host."""

    id: str
    submitted: float
    spec: Spec
    needs: Needs
    inputs: Inputs
    console: Console
    preferred: Sequence[str] = ()
    node: str | None = None  # set to a node's id to plan only that node of a distributed job
    commit: str | None = None  # of the repository that the code is from
    is_dirty: bool | None = None  # whether a tracked file differed from that commit


class Placement(NamedTuple):
    """A backend's answer to where a job would run."""

    basis: HostFacts  # the facts that the target reported about itself
    facts: HostFacts  # of the machine that runs the job
    machine: Machine  # the least capable machine that might run the job
    gpus: GpuRequest
    batch: Batch | None = None
    time_limit_s: float | None = None  # the limit that the supervisor enforces
    sweep: Sweep | None = None  # set if the job's own batch script makes it a sweep
    shape: Topology | None = None  # set if the backend names the job's nodes
    engine: Engine | None = None
    objects: Sequence[Json] = ()  # the Kubernetes objects that the client itself creates
    probes: Mapping[str, Options] = {}  # probe jobs, keyed by the unknown that each would reveal
    is_vague: bool = False  # the probes are needed even if the job has no framework
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


class Planned(NamedTuple):
    """A plan, with its placement and what to tell the user about it."""

    plan: Plan
    placement: Placement
    notes: list[str]
    warnings: list[str]
    is_guesswork: bool  # the plan depends on a driver or a GPU that is not known
    release: tuple[str, str] | None = None  # the framework, and its version


def _path_in_sandbox(project: Path) -> str:
    """Return the project's own path, so that `..` means the same in the job as it does here."""
    parts = [part.replace(":", "_") for part in project.parts[1:]]  # a colon would split PYTHONPATH
    return "/".join(["_"] * (_LEAST_DEPTH - len(parts)) + parts)


def plan(
    request: JobRequest, placement: Placement, resolved: Sequence[FrameworkBounds] = ()
) -> Planned:
    """Choose the job's software for its placement, and return the agent's plan."""
    spec, options = request.spec, request.spec.options
    for_stack = containers.without_layer(spec)
    chosen = choice.choose(request.needs, for_stack, placement.machine, request.preferred, resolved)
    notes, sweep = list(placement.notes), placement.sweep or spec.sweep
    shape = placement.shape or spec.shape
    if chosen.cuda:
        notes.append(
            f"{chosen.framework} {chosen.version} with CUDA {chosen.cuda}; `ferry env` says why"
        )
    stack = chosen.stack._replace(refreshed_by=request.id if options.refresh else None)
    if container := containers.image_of(spec):
        stack = stack._replace(micromamba=choice.TO_COME)  # in case the host has no Apptainer
    result = Plan(
        id=request.id,
        name=options.name,
        target=spec.target.name,
        host=spec.target.address,
        submitted=request.submitted,
        command=spec.program.command,
        in_python=spec.program.in_python,
        folder=spec.folder,
        cargo=request.inputs,
        links=dict(options.link),
        caches=list(options.cache),
        project_key=files.digest_of(os.fsencode(spec.project))[:16],
        project_path=_path_in_sandbox(spec.project),
        stack=stack,
        container=container,
        modules=list(options.module),
        frameworks=list(chosen.frameworks),
        driver=placement.machine.driver,
        batch=placement.batch,
        engine=placement.engine,
        sweep=sweep,
        cuda=chosen.site_cuda,
        cudnn=chosen.site_cudnn,
        gpus=placement.gpus,
        variables=dict(options.env),
        setup=list(options.setup),
        time_limit_s=placement.time_limit_s,
        grace_s=DEFAULT_GRACE_S if options.grace is None else options.grace,
        stall_limit_s=options.stall_limit,
        retries=options.retries,
        resume_arguments=list(options.resume_arg),
        is_resumed=bool(request.inputs.resumed_job or request.inputs.resumed_tree),
        after=list(options.after),
        notifies=bool(options.notify),
        warm=options.warm,
        console=Console() if sweep else request.console,
        shape=shape and shape._replace(job=request.id),
        spec={
            "command": spec.program.as_typed,
            "project": str(spec.stands_in_for or spec.project),
            "program": to_json(spec.program),
            "options": to_json(options._replace(notify=None)),
            "needs": to_json(request.needs),
            "usage": spec.usage,
            "commit": request.commit,
            "dirty": request.is_dirty,
        },
    )
    if shape and shape.keras:
        from gpuferry.plan.stack import keras

        result, changes = keras.provide(result, placement.machine)
        notes += changes
    if request.node:
        result = result.for_node(request.node)
    warnings = [*placement.warnings, *chosen.warnings]
    depends_on_gpu = chosen.frameworks or stack.toolchain.uses_nvcc or stack.toolchain.links
    is_guesswork = bool(placement.probes and (depends_on_gpu or placement.is_vague))
    release = (chosen.framework, chosen.version) if chosen.framework and chosen.version else None
    return Planned(result, placement, notes, warnings, is_guesswork, release)


def choose_gpus(options: Options, target: Target, facts: HostFacts, usual: int = 1) -> GpuRequest:
    """Decide how many GPUs a job gets on a host. Refuse a request that it can never meet."""
    host, allowed = target.address, target.allowed_gpu_ids
    model, number = options.gpus or (None, len(options.gpu_ids or ()) or None)
    if number == 0:
        return GpuRequest()
    if not facts.gpus:
        if facts.slurm_login:
            raise FerryError(
                f"{host} has no GPU and a Slurm configuration, so it is a login node",
                f"slurm:{host} names the cluster behind it; --gpus 0 runs on the login node itself",
            )
        if facts.gpu_fault:
            raise FerryError(
                f"the GPUs of {host} cannot be used: {facts.gpu_fault}",
                f"{remedy_for(facts.gpu_fault)}; --gpus 0 uses the CPU",
            )
        if number or options.gpu_memory:
            raise FerryError(
                f"{host} has no NVIDIA GPU", "--on another host, or --gpus 0 for the CPU"
            )
        return GpuRequest()
    if allowed is not None and (forbidden := sorted({*(options.gpu_ids or ())} - {*allowed})):
        raise FerryError(
            f"GPU {forbidden[0]} is not in allowed-gpu-ids of {target.name}, {list(allowed)}",
            "another GPU, or change that setting",
        )
    request = GpuRequest(number or usual, model, options.gpu_ids or allowed)
    request = request._replace(ignored=target.ignore_processes)
    request = request._replace(memory_mib=options.gpu_memory, shares=options.share)
    if len(request.candidates(facts.gpus)) < request.number:
        wanted = count_of(request.number, f"{model} GPU" if model else "GPU")
        wanted += f" of {options.gpu_memory / 1024:.3g}G" if options.gpu_memory else ""
        among = "" if request.ids is None else f" among {list(request.ids)}"
        listing = "".join(f"\n    {_describe_gpus(gpu)}" for gpu in facts.gpus)
        fits_alone = len(request._replace(shares=False).candidates(facts.gpus)) >= request.number
        raise FerryError(
            f"{host} cannot give {wanted}{among}. It has:{listing}",
            "leave out --share" if fits_alone else "--gpus or --gpu-ids that fit these",
        )
    return request


def _describe_gpus(gpu: Gpu) -> str:
    hidden = " (hidden by CUDA_VISIBLE_DEVICES there)" if gpu.hidden else ""
    size = f", {gpu.nominal_mib / 1024:.3g}G" if gpu.nominal_mib else ""
    size += ", in exclusive compute mode, so not for --share" if gpu.is_exclusive else ""
    return f"{gpu.id}: {gpu.name}{size}" + (f" (broken: {gpu.fault})" if gpu.fault else hidden)
