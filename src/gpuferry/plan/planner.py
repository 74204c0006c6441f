"""Spec + host facts -> plan. No input and no output, so a dry run shows the very request."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.agent import files
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.plan import Cargo, Console, Plan
from gpuferry.agent.records import to_json
from gpuferry.plan import gpus, stack
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.spec import Spec


class Order(NamedTuple):
    """Everything about a job that does not depend on the host."""

    id: str
    submitted: float
    spec: Spec
    needs: Needs
    cargo: Cargo
    console: Console
    preferred: Sequence[str] = ()


class Planned(NamedTuple):
    plan: Plan
    facts: HostFacts
    notes: list[str]
    warnings: list[str]


def plan(order: Order, facts: HostFacts) -> Planned:
    spec, options = order.spec, order.spec.options
    request = gpus.choose(options, spec.target, facts)
    chosen, warnings = stack.choose(
        order.needs, options, facts, on_gpu=request.number > 0, preferred=order.preferred
    )
    notes = []
    if not request.number and options.gpus is None:
        notes.append(f"{spec.target.address} has no NVIDIA GPU, so the job runs on the CPU")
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
        stack=chosen,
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
    return Planned(result, facts, notes, warnings)
