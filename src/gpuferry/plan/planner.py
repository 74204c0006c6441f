"""Spec + host facts -> plan. No input and no output, so a dry run shows the very request."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.agent import files
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.gpus.model import GpuRequest
from gpuferry.agent.plan import Cargo, Console, Plan
from gpuferry.agent.records import to_json
from gpuferry.plan import gpus
from gpuferry.plan.config import Target
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack import choice
from gpuferry.plan.stack.builds import Machine


class Order(NamedTuple):
    """Everything about a job that does not depend on the host."""

    id: str
    submitted: float
    spec: Spec
    needs: Needs
    cargo: Cargo
    console: Console
    preferred: Sequence[str] = ()
    proves_gpu: bool = True


class Planned(NamedTuple):
    plan: Plan
    facts: HostFacts
    notes: list[str]
    warnings: list[str]


def plan(order: Order, facts: HostFacts) -> Planned:
    spec, options = order.spec, order.spec.options
    request = gpus.choose(options, spec.target, facts)
    machine = machine_of(spec.target, facts, request)
    chosen = choice.choose(order.needs, options, machine, order.preferred)
    notes = []
    if not request.number and options.gpus is None:
        notes.append(f"{spec.target.address} has no NVIDIA GPU, so the job runs on the CPU")
    if chosen.cuda:
        notes.append(
            f"{chosen.framework} {chosen.version} with CUDA {chosen.cuda}; `ferry env` says why"
        )
    result = Plan(
        id=order.id,
        name=options.name,
        target=spec.target.name,
        host=spec.target.address,
        submitted=order.submitted,
        command=spec.program.command,
        in_python=spec.program.in_python,
        folder=spec.folder,
        cargo=order.cargo,
        links=dict(options.link),
        caches=list(options.cache),
        project_key=files.digest_of(os.fsencode(spec.project))[:16],
        stack=chosen.stack,
        modules=list(options.module),
        frameworks=list(chosen.frameworks) if order.proves_gpu else [],
        driver=facts.driver,
        cuda=chosen.site_cuda,
        cudnn=chosen.site_cudnn,
        gpus=request,
        variables=dict(options.env),
        setup=list(options.setup),
        time_limit_s=options.time,
        retries=options.retries,
        console=order.console,
        spec={
            "command": spec.program.as_typed,
            "project": str(spec.project),
            "program": to_json(spec.program),
            "options": to_json(options),
            "needs": to_json(order.needs),
        },
    )
    return Planned(result, facts, notes, list(chosen.warnings))


def machine_of(target: Target, facts: HostFacts, request: GpuRequest) -> Machine:
    capabilities = {gpu.capability for gpu in request.candidates(facts.gpus)}
    return Machine(
        name=target.address,
        on_gpu=request.number > 0,
        driver=facts.driver,
        capabilities=sorted(filter(None, capabilities)) if request.number else [],
        glibc=facts.glibc,
        processor=facts.processor,
        python=facts.python,
    )
