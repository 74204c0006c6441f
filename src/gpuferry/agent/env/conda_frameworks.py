"""The rules for an environment whose framework comes from conda, since a conda package needs it.

Packages compiled against conda's build of a framework do not load with PyPI's, and vice versa.
A solution is a list of exact conda packages, each as NAME-VERSION-BUILD.
"""

from __future__ import annotations

import re
from typing import Collection, Sequence

from gpuferry.agent.env.conda import without_version
from gpuferry.core.model.native import CondaPackages
from gpuferry.core.model.package_names import name_of

# For each conda framework: its PyPI names, and the PyPI packages that must match its build.
_FAMILIES = {
    "pytorch": ("torch", "torchvision", "torchaudio", "torchcodec"),
    "tensorflow": ("tensorflow",),
    "jaxlib": ("jaxlib", "jax"),
}
_CUDA_WHEEL = re.compile("nvidia-(?!ml-py)|jax-cuda")
_LIMIT = re.compile(r"[<>=!~]=?[\d.*]+")


def with_framework(
    wanted: CondaPackages, solution: Sequence[str], requirements: Sequence[str]
) -> CondaPackages | None:
    """Return all that conda has to install if the solution has a framework, or else None."""
    if not (members := _members(solution)):
        return None
    asked = {
        _conda_name(name_of(line)): ",".join(_LIMIT.findall(line.partition(";")[0]))
        for line in requirements
        if name_of(line) in members
    }
    others = [pin for pin in wanted.pins if without_version(pin) not in asked]
    specs = [*wanted.packages, *others, *(name + limits for name, limits in asked.items())]
    return wanted._replace(packages=specs, pins=())


def replaced_wheels(requirements: Sequence[str], solution: Sequence[str]) -> list[str]:
    """Return the packages of PyPI that the solution's framework makes needless."""
    if not (members := _members(solution)):
        return []
    present = [name for name in members if _conda_name(name) in _names(solution)]
    return [*present, *filter(_CUDA_WHEEL.match, map(name_of, requirements))]


def companions_among(names: Collection[str], solution: Sequence[str]) -> list[str]:
    """Return those of PyPI's packages that would not load beside the solution's framework."""
    return sorted(set(names).intersection(_members(solution)))


def _members(solution: Sequence[str]) -> list[str]:
    return [name for each in _FAMILIES.keys() & _names(solution) for name in _FAMILIES[each]]


def _names(solution: Sequence[str]) -> set[str]:
    return {package.rsplit("-", 2)[0] for package in solution}


def _conda_name(name: str) -> str:
    return "pytorch" if name == "torch" else name
