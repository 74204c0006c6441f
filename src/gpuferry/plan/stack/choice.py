"""A job's Python and packages. The tables are read only for a job that has a framework."""

import re
from collections.abc import Sequence

from gpuferry.core.model.plan import Stack
from gpuferry.core.system.errors import UsageError
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.stack.builds import Choice, Machine

TO_COME = "?"  # stands for the hash of a program to send, until that is looked up

_FRAMEWORK = re.compile(r"(tensorflow([-_][cg]pu)?|torch|jax)(?![\w.-])", re.IGNORECASE)
# Packages that mean a framework, where the requirements do not name it.
_IMPLIED = re.compile(
    r"(?:(torch)(?:vision|audio)|(?:pytorch[-_])?(lightning)|(flax|optax))(?![\w.-])"
)


def choose(
    needs: Needs, options: Options, machine: Machine, preferred: Sequence[str] = ()
) -> Choice:
    if options.has_own_interpreter:
        if options.with_:
            raise UsageError(
                f"--with cannot add to {options.python}, which is used as it is",
                "--python with a version, so that ferry builds an environment",
            )
        packages = [package._replace(build_key=None) for package in needs.local_packages]
        stack = Stack(interpreter=options.python, local_packages=packages)
        return Choice(stack, reasons=[f"{options.python} is used as it is"])
    stack = Stack(
        python=options.python or needs.python,
        requirements=_requirements(needs, options),
        constraints=[c for c in needs.constraints if not _is_overridden(c, options)],
        index_options=list(needs.index_options),
        preferred=list(preferred),
        local_packages=list(needs.local_packages),
    )
    choice = Choice(stack)
    if any(map(names_framework, stack.requirements)):
        from gpuferry.plan.stack.recipe import refine

        site_cuda = any(re.search("^auto$|cuda", name, re.IGNORECASE) for name in options.module)
        choice = refine(stack, machine, site_cuda=site_cuda)
    return choice._replace(stack=_with_tools(choice.stack, machine))


def names_framework(requirement: str) -> bool:
    return bool(_FRAMEWORK.match(requirement))


def _requirements(needs: Needs, options: Options) -> list[str]:
    lines = list(needs.requirements)
    if options.with_:
        from gpuferry.plan.stack.requested import with_extras

        lines = with_extras(lines, [extra for extra in options.with_ if not needs.is_local(extra)])
    return with_implied_frameworks(lines)


def with_implied_frameworks(lines: Sequence[str]) -> list[str]:
    named = {match[0].lower() for match in map(_FRAMEWORK.match, lines) if match}
    implied = {"jax" if match[3] else "torch" for match in map(_IMPLIED.match, lines) if match}
    if not named | implied and any(re.match(r"keras(?![\w.-])", line) for line in lines):
        implied.add("tensorflow")  # its default backend
    return [*lines, *sorted(implied - named)]


def _is_overridden(constraint: str, options: Options) -> bool:
    if not options.with_:
        return False
    from gpuferry.plan.stack.requested import with_extras

    return constraint not in with_extras([constraint], [e for e in options.with_ if "=" in e])


def _with_tools(stack: Stack, machine: Machine) -> Stack:
    if stack.python and machine.python and _satisfies(machine.python, stack.python):
        stack = stack._replace(python=None)
    builds = stack.python or stack.requirements or any(p.build_key for p in stack.local_packages)
    needs_conda = stack.python or stack.conda
    return stack._replace(
        uv=TO_COME if builds else None, micromamba=TO_COME if needs_conda else None
    )


def _satisfies(version: str, wanted: str) -> bool:
    if re.fullmatch(r"[0-9.]+", wanted):
        return f"{version}.".startswith(f"{wanted}.")
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(wanted).contains(version, prereleases=True)
