"""`ferry env`"""

import re
from typing import Any

import click

from gpuferry import backends
from gpuferry.agent.errors import UsageError
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.cli.what import WhatCommand, kind_of, what_parameters
from gpuferry.plan import gpus, planner, spec
from gpuferry.plan.needs import discovery
from gpuferry.plan.stack import choice
from gpuferry.plan.stack.builds import Machine


@click.command(cls=WhatCommand, context_settings={"allow_interspersed_args": True})
@parameters.run_options("on", "gpus", "gpu-ids", "python", "with", "module", "quiet", "verbose")
@click.option("--driver", metavar="VERSION", help="Plan for this NVIDIA driver, with no host.")
@click.option("--capability", metavar="X.Y", help="Plan for this compute capability, likewise.")
@parameters.json_option
@what_parameters
def env(
    what: tuple[str, ...], driver: str | None, capability: str | None, as_json: bool, **given: Any
) -> None:
    """Show the Python, framework, CUDA and cuDNN that a job would get, and why."""
    job = spec.build(what, kind_of(given), parameters.typed(given))
    needs = discovery.for_spec(job)
    if driver or capability:
        machine = _imagined(driver, capability, given["on"], on_gpu=job.options.gpus != (None, 0))
    else:
        with backends.connect(job.target) as backend:
            facts = backend.facts()
        machine = planner.machine_of(job.target, facts, gpus.choose(job.options, job.target, facts))
    chosen = choice.choose(needs, job.options, machine)
    for warning in (*needs.warnings, *chosen.warnings):
        voice.warn(warning)
    stack = chosen.stack
    view = {
        "framework": chosen.framework,
        "version": chosen.version,
        "python": stack.interpreter or stack.python or machine.python,
        "cuda": chosen.cuda,
        "cudnn": chosen.cudnn,
        "packages": [*stack.requirements, *stack.conda],
        "reasons": [
            f"source of the requirements: {needs.source}",
            *chosen.reasons,
            *chosen.warnings,
        ],
    }
    if as_json:
        print_json(view)
        return
    rows = []
    for key, value in view.items():
        items = value if isinstance(value, list) else filter(None, [value])
        rows += [("" if number else key, str(item)) for number, item in enumerate(items)]
    print_table(rows)


def _imagined(
    driver: str | None, capability: str | None, on: str | None, *, on_gpu: bool
) -> Machine:
    if on:
        raise UsageError("--driver and --capability stand in for a host", "leave out --on")
    if driver and not re.fullmatch(r"[0-9]{3}(\.[0-9]+)*", driver):
        raise UsageError(f"{driver} is not a driver's version", "550.54.14, as nvidia-smi shows it")
    match = re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", capability or "")
    if capability and not match:
        raise UsageError(f"{capability} is not a compute capability", "8.6, or sm_86")
    return Machine("that host", on_gpu, driver, [f"{match[1]}.{match[2]}"] if match else [])
