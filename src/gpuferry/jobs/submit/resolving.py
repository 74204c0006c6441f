"""Has uv resolve a job's requirements before it is planned, once for each host.

The host's uv answers, since its settings and mirrors decide what will be installed. The result is
remembered here, so that later launches need neither a round trip nor an index.
"""

import json
import re

from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import KUBERNETES
from gpuferry.core.system import files, records
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec, read_secrets
from gpuferry.plan.stack import choice
from gpuferry.plan.stack.builds import Choice, FrameworkBounds, Machine, Resolution

_MOST_REMEMBERED = 200
_INDEX_SETTING = re.compile(r"(UV|PIP)_\w*(INDEX|FIND_LINKS|EXCLUDE_NEWER)\w*|(?i:\w+_proxy)")


def is_needed(spec: Spec, needs: Needs, machine: Machine) -> bool:
    """Say whether the plan depends on resolving the requirements.

    On a CPU, any build will do for a single task. But the Python that ferry chooses for its
    framework may be too new for another pin.
    """
    lines = [*needs.requirements, *spec.options.with_]
    if not lines or spec.options.has_own_interpreter:
        return False
    pins = [line for line in lines if "==" in line and not choice.names_framework(line)]
    chooses_python = any(map(choice.names_framework, lines)) and not spec.options.python
    return bool(machine.on_gpu or spec.shape or (pins and chooses_python))


def remembered(
    backend: Backend, needs: Needs, options: Options, machine: Machine
) -> Resolution | None:
    rows = backend.link.memory.get("resolved", {}).get(_key(needs, options, machine))
    return (
        None
        if rows is None
        else Resolution([records.from_row(FrameworkBounds, row) for row in rows])
    )


def on_host(
    backend: Backend,
    spec: Spec,
    needs: Needs,
    placement: Placement,
    packer: Packer,
    *,
    for_a_run: bool,
) -> Resolution:
    """Return the cached resolution, or resolve. Only `for_a_run` uses secrets and caches."""
    options, machine = spec.options, placement.machine
    if not options.refresh and (known := remembered(backend, needs, options, machine)):
        return known
    from gpuferry.jobs.submit.resolvers import (
        Ask,
        HostResolver,
        ask_here,
        without_builds_or_secrets,
    )
    from gpuferry.plan.stack import framework_bounds

    variables = {**options.env, **read_secrets(options)} if for_a_run else _index_settings(options)
    ask: Ask
    if for_a_run or backend.scheduler != KUBERNETES:
        ask = HostResolver(backend, placement.basis, variables, packer).ask
    else:
        ask = ask_here  # since asking there would create a holder pod
    if not for_a_run:
        return framework_bounds.resolve(needs, options, machine, without_builds_or_secrets(ask))
    packer.reporter.say(f"resolving the requirements for {machine.name}, once")
    result = framework_bounds.resolve(needs, options, machine, ask)
    if not result.error or _is_built_as_planned(
        backend, choice.choose(needs, options, machine, resolved=result.frameworks)
    ):
        earlier = list(backend.link.memory.get("resolved", {}).items())[-_MOST_REMEMBERED:]
        latest = (_key(needs, options, machine), result.frameworks)
        backend.link.remember(resolved=dict([*earlier, latest]))
    return result


def forget(backend: Backend) -> None:
    backend.link.remember(resolved={})


def _is_built_as_planned(backend: Backend, chosen: Choice) -> bool:
    """Say whether the host has the environment, with no framework that resolving would reveal."""
    built = backend.agent.built_frameworks(chosen.stack)
    return built is not None and set(built) <= set(chosen.frameworks)


def _index_settings(options: Options) -> dict[str, str]:
    return {name: value for name, value in options.env.items() if _INDEX_SETTING.fullmatch(name)}


def _key(needs: Needs, options: Options, machine: Machine) -> str:
    parts = [
        choice.as_asked(needs, options, machine),
        options.module,
        machine,
        _index_settings(options),
        bool(needs.tensorflow_1),
    ]
    return files.digest_of(json.dumps(parts).encode())[:20]
