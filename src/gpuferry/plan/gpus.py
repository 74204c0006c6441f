"""Decides how many GPUs a job gets on a host, and refuses a request that it can never meet."""

from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import Gpu, GpuRequest, remedy_for
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.plan.config import Target
from gpuferry.plan.options import Options


def choose(options: Options, target: Target, facts: HostFacts, usual: int = 1) -> GpuRequest:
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
    request = request._replace(memory_mib=options.gpu_memory, shares=options.share)
    if len(request.candidates(facts.gpus)) < request.number:
        wanted = count_of(request.number, f"{model} GPU" if model else "GPU")
        wanted += f" of {options.gpu_memory / 1024:.3g}G" if options.gpu_memory else ""
        among = "" if request.ids is None else f" among {list(request.ids)}"
        listing = "".join(f"\n    {_describe(gpu)}" for gpu in facts.gpus)
        raise FerryError(
            f"{host} cannot give {wanted}{among}. It has:{listing}",
            "--gpus or --gpu-ids that fit these, or --gpus 0 for the CPU",
        )
    return request


def _describe(gpu: Gpu) -> str:
    hidden = " (hidden by CUDA_VISIBLE_DEVICES there)" if gpu.hidden else ""
    size = f", {gpu.nominal_mib / 1024:.3g}G" if gpu.nominal_mib else ""
    return f"{gpu.id}: {gpu.name}{size}" + (f" (broken: {gpu.fault})" if gpu.fault else hidden)
