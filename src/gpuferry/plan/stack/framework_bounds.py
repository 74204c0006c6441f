"""Learns from uv which frameworks a job's packages bring, and which releases of them they allow.

The tables know what suits a machine, and only the resolver knows what suits the other packages. So
ferry chooses, has the choice resolved, and chooses again until the two agree. The Python is
settled in the same way, where an old pin has no wheel for the first choice.
"""

import re
from collections.abc import Callable, Iterator

from gpuferry.core.model.plan import Stack
from gpuferry.core.model.uv_query import REQUEST_NAME, UNREACHABLE, Answer, Query, date_hint
from gpuferry.core.system.errors import FerryError
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.stack import choice
from gpuferry.plan.stack.builds import (
    PYTHON,
    USUAL_PYTHON,
    FrameworkBounds,
    Machine,
    Resolution,
    numbers,
    uv_platform,
)
from gpuferry.plan.stack.requested import allows_python, exact_python

_CONFLICT = "No solution found"
_NOT_BUILT = "building from source is disabled"  # read-only commands run uv with --no-build
_LACKS_WHEEL = re.compile(
    r"([\w.-]+==[\w.+!]+) has no wheels with a matching Python"
    r"|Failed to [a-z ]*build `([\w.-]+==.+?)`"
)
_PIN = re.compile(r"^(tensorflow|torch|jax)==([0-9.]*[0-9])\S* *(?:# via (.*))?", re.MULTILINE)


def resolve(
    needs: Needs, options: Options, machine: Machine, ask: Callable[[Query], Answer]
) -> Resolution:
    """Return bounds that keep `choice.choose` to the releases that the other packages allow."""
    bounds: dict[str, FrameworkBounds] = {}
    while True:  # the loop ends because the bounds only narrow
        known = list(bounds.values())
        chosen = choice.choose(needs, options, machine, resolved=known)
        stack = chosen.stack._replace(requirements=chosen.stack.looser or chosen.stack.requirements)
        answer = ask(_query(stack, machine))
        refusal = answer.error or ""
        rules_out_choice = bool(chosen.versions) and _CONFLICT in refusal
        if rules_out_choice:
            asked = choice.as_asked(needs, options, machine)._replace(python=stack.python)
            answer = ask(_query(asked, machine))
        if answer.error:
            wanted, failed = options.python or needs.python, _query(stack, machine)
            pythons = _older_pythons(answer.error, wanted, failed, ask)
            usable = (p for p in pythons if _can_choose(needs, options, machine, [*known, p]))
            if not (older := next(usable, None)):
                return Resolution(known, answer.error)
            bounds[PYTHON] = older
            continue
        for found in _frameworks_in(answer.pins):
            before, planned = bounds.get(found.name), chosen.versions.get(found.name)
            if planned and numbers(found.newest) < numbers(planned):
                bounds[found.name] = found._replace(above=before and before.above)
            elif planned and rules_out_choice and numbers(found.newest) > numbers(planned):
                if _NOT_BUILT in refusal:  # a real run may build from source and succeed
                    return Resolution(known, refusal)
                bounds[found.name] = found._replace(above=planned)
            elif not before and found.name not in chosen.frameworks:
                bounds[found.name] = found
        if list(bounds.values()) == known:
            return Resolution(known)


def _older_pythons(
    error: str, wanted: str | None, failed: Query, ask: Callable[[Query], Answer]
) -> Iterator[FrameworkBounds]:
    """Yield the Pythons, newest first, for which the release that uv failed on has a wheel."""
    if exact_python(wanted) or not (match := _LACKS_WHEEL.search(" ".join(error.split()))):
        return
    pin = match[1] or match[2]
    alone = failed._replace(
        stack=failed.stack._replace(requirements=[pin]),
        arguments=[*failed.arguments, "--no-deps", "--no-build"],
    )
    for minor in range(numbers(failed.python)[1] - 1, 5, -1):
        if allows_python(wanted, minor) and not ask(alone._replace(python=f"3.{minor}")).error:
            yield FrameworkBounds(PYTHON, f"3.{minor}", [pin])


def _can_choose(
    needs: Needs, options: Options, machine: Machine, bounds: list[FrameworkBounds]
) -> bool:
    try:
        choice.choose(needs, options, machine, resolved=bounds)
    except FerryError:
        return False
    return True


def caveat(error: str) -> str:
    """Return the warning for a plan that is shown though uv could not resolve its requirements."""
    why = "no package index answers" if re.search(UNREACHABLE, error) else " ".join(error.split())
    hint = None if _NOT_BUILT in error else date_hint(error)
    return (
        "ferry cannot tell whether other packages bring a framework or limit its version, "
        f"since it could not resolve them: {why.removeprefix('error: ')[:400]}"
        + (f"; try {hint}" if hint else "")
    )


def _query(stack: Stack, machine: Machine) -> Query:
    # uv gives the newest release to what comes first, and the framework matters most.
    lines = sorted(stack.requirements, key=lambda line: not choice.names_framework(line))
    return Query(
        stack._replace(requirements=lines),
        python=_one_version(stack.python or machine.python),
        platform=uv_platform(machine.processor, machine.glibc),
        arguments=stack.firm_date_arguments,
    )


def _one_version(python: str | None) -> str:
    if python and len(numbers(python)) > 1 and python[0].isdigit():
        return ".".join(map(str, numbers(python)))
    allowed = (minor for minor in range(6, 30) if allows_python(python, minor))
    return f"3.{min(allowed, key=lambda minor: abs(minor - USUAL_PYTHON), default=USUAL_PYTHON)}"


def _frameworks_in(pins: str) -> Iterator[FrameworkBounds]:
    """Yield the pinned frameworks, except any that only another framework requires.

    For example, TensorFlow 2.12 requires JAX.
    """
    for name, version, via in _PIN.findall(pins):
        sources = [source for source in via.split(", ") if not source.startswith("-c ")]
        if not all(map(choice.names_framework, sources)):
            yield FrameworkBounds(
                name, version, [s for s in sources if s and not s.startswith(("-", REQUEST_NAME))]
            )
