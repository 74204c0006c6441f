"""Choosing a job's Python and packages, from its needs and the host's facts."""

import re
from collections.abc import Sequence

from gpuferry.agent.errors import UsageError
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.plan import Stack
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options

UV_TO_COME = "uv"  # stands for the hash of the uv binary, until that is looked up


def choose(
    needs: Needs, options: Options, facts: HostFacts, *, on_gpu: bool, preferred: Sequence[str] = ()
) -> tuple[Stack, list[str]]:
    """The stack, and warnings about it."""
    if uses_own_interpreter(options):
        if options.with_:
            raise UsageError(
                f"--with cannot add to {options.python}, which is used as it is",
                "--python with a version, so that ferry builds an environment",
            )
        packages = [package._replace(build_key=None) for package in needs.local_packages]
        return Stack(interpreter=options.python, local_packages=packages), []
    python = options.python or needs.python
    if python and _satisfies(facts.python, python):
        python = None
    requirements = list(needs.requirements)
    warnings: list[str] = []
    if options.with_ or (requirements and on_gpu):
        from gpuferry.plan import packages as package_rules

        requirements = package_rules.with_extras(requirements, options.with_)
        if on_gpu:
            requirements, warnings = package_rules.with_cuda(requirements)
    builds = python or requirements or any(package.build_key for package in needs.local_packages)
    stack = Stack(
        uv=UV_TO_COME if builds else None,
        python=python,
        requirements=requirements,
        constraints=list(needs.constraints),
        index_options=list(needs.index_options),
        preferred=list(preferred),
        local_packages=list(needs.local_packages),
    )
    return stack, warnings


def uses_own_interpreter(options: Options) -> bool:
    return bool(options.python) and not re.fullmatch(r"[0-9.]+", options.python or "")


def _satisfies(version: str, wanted: str) -> bool:
    if re.fullmatch(r"[0-9.]+", wanted):
        return f"{version}.".startswith(f"{wanted}.")
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(wanted).contains(version, prereleases=True)
