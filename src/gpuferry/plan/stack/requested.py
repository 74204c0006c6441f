"""Checks framework builds and Python versions against the user's requirements."""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuferry.core.model.package_names import name_of
from gpuferry.plan.needs.requirements import parse_requirement
from gpuferry.plan.stack.builds import Build, FrameworkBounds, Machine, numbers

_LAST_PYTHON_OF_TENSORRT_8_5 = 10
_LAST_CUDA_THAT_JAX_DROPPED = 11


class Requested:
    """The user's requirements and constraints, by package, as they apply on one machine."""

    def __init__(
        self,
        lines: Sequence[str],
        constraints: Sequence[str],
        python: str | None,
        machine: Machine,
        resolved: Sequence[FrameworkBounds] = (),
        day: str | None = None,
    ) -> None:
        self.python = python
        self.day = day  # the day of --as-of
        self.of_code: dict[str, str] = {}  # by framework, the versions that the code can run on
        self._resolved = resolved
        likely_python = _likely_python(python, machine.python or "3.12")
        self._environment = {
            "sys_platform": "linux",
            "platform_system": "Linux",
            "os_name": "posix",
            "platform_machine": machine.processor,
            "python_version": ".".join(likely_python.split(".")[:2]),
            "python_full_version": likely_python,
        }
        self._required = self._by_name(lines)
        limits = [line.partition(" --hash")[0] for line in constraints]
        self._constrained = self._by_name([*limits, *(found.requirement for found in resolved)])

    def __contains__(self, name: str) -> bool:
        return name in self._required

    def specifier(self, name: str) -> SpecifierSet:
        found = [*self._required.get(name, ()), *self._constrained.get(name, ())]
        return SpecifierSet(",".join(str(requirement.specifier) for requirement in found))

    def packages_requiring_newer(self, framework: str) -> Sequence[str]:
        """Return the packages that require the framework, if they rule out its older releases."""
        return next((r.via for r in self._resolved if r.name == framework and r.above), ())

    def extras(self, name: str) -> set[str]:
        return {extra for requirement in self._required[name] for extra in requirement.extras}

    def is_from_url(self, name: str) -> bool:
        return any(requirement.url for requirement in self._required[name])

    def admits(self, build: Build) -> bool:
        """Say whether the requirement on the framework itself allows this build."""
        local = f"+cu{build.cuda.replace('.', '')}" if build.framework == "torch" else ""
        named_cuda = re.findall(r"cuda(\d+)", " ".join(self.extras(build.framework)))
        if build.framework == "jax" and not self.specifier("jaxlib"):
            # No release in the tables has such an extra, and with it JAX would get no CUDA at all.
            named_cuda = [major for major in named_cuda if int(major) > _LAST_CUDA_THAT_JAX_DROPPED]
        return self.specifier(build.framework).contains(build.version + local) and all(
            build.cuda.startswith(major) for major in named_cuda
        )

    def is_published(self, build: Build) -> bool:
        return not self.day or build.published <= self.day

    def goes_with(self, build: Build) -> bool:
        """Say whether the pins on packages that are released with the framework allow the build."""
        return all(self.allows(name, versions) for name, versions in build.released_with.items())

    def allows(self, name: str, versions: str) -> bool:
        wanted = self.specifier(name)
        return not wanted or overlap(wanted, SpecifierSet(versions))

    def pythons_for(self, build: Build) -> list[int]:
        oldest, newest = self._python_range(build)
        return [minor for minor in range(oldest, newest + 1) if allows_python(self.python, minor)]

    def conflict(self, build: Build) -> str | None:
        """Return what else the user asked for that `build` cannot work with, if anything."""
        if not self.pythons_for(build):
            oldest, newest = self._python_range(build)
            return f"{build} needs Python 3.{oldest} to 3.{newest}, not {self.python}"
        for name, allowed in build.companions.items():
            if not self.allows(name, allowed):
                return f"{build} needs {name}{allowed}, not {name}{self.specifier(name)}"
        if build.built_with and (cudnn := self.cudnn_pin(build)):
            least = build.built_with[1]
            if build.framework == "tensorflow" and numbers(cudnn) < numbers(least):
                return f"{build} needs cuDNN {least} or newer, not the {cudnn} that you pin"
        return None

    def cudnn_pin(self, build: Build) -> str | None:
        clauses = self.specifier(f"nvidia-cudnn-cu{numbers(build.cuda)[0]}")
        return next((clause.version for clause in clauses if clause.operator == "=="), None)

    def _python_range(self, build: Build) -> tuple[int, int]:
        oldest, newest = build.pythons
        has_tensorrt = build.tensorrt and "tensorrt" in self
        return oldest, min(newest, _LAST_PYTHON_OF_TENSORRT_8_5) if has_tensorrt else newest

    def _by_name(self, lines: Sequence[str]) -> dict[str, list[Requirement]]:
        found: dict[str, list[Requirement]] = {}
        for requirement in map(Requirement, filter(name_of, lines)):
            if not requirement.marker or requirement.marker.evaluate(self._environment):
                found.setdefault(canonicalize_name(requirement.name), []).append(requirement)
        return found


def with_extras(requirements: Sequence[str], extras: Sequence[str]) -> list[str]:
    """Add `--with` requirements. One that names a version replaces the project's own."""
    parsed = [parse_requirement(extra, "--with") for extra in extras]
    replaced = {canonicalize_name(r.name) for r in parsed if r.specifier or r.url}
    kept = [line for line in requirements if name_of(line) not in replaced]
    return list(dict.fromkeys([*kept, *map(str, parsed)]))


def exact_python(wanted: str | None) -> int | None:
    """Return the minor version if `wanted` is one version of Python, and not a range."""
    return numbers(wanted)[1] if wanted and wanted[0].isdigit() and numbers(wanted)[1:] else None


def _likely_python(wanted: str | None, hosts: str) -> str:
    """Return the host's Python if it will do, or else the last patch of the nearest that does."""
    own = numbers(hosts)[1]
    nearest_first = sorted(range(6, 30), key=lambda minor: abs(minor - own))
    minor = next((each for each in nearest_first if allows_python(wanted, each)), own)
    return hosts if minor == own else f"3.{minor}.99"


def allows_python(wanted: str | None, minor: int) -> bool:
    if wanted and wanted[0].isdigit():
        return numbers(wanted)[:2] in ((3,), (3, minor))
    return overlap(SpecifierSet(wanted or ""), SpecifierSet(f"==3.{minor}.*"))


def overlap(one: SpecifierSet, other: SpecifierSet) -> bool:
    """Say whether some version meets both, by trying those at and just above each bound."""
    both = one & other
    bounds = [clause.version.removesuffix(".*") for clause in both]
    nearby = [f"{bound}{tail}" for bound in bounds for tail in ("", ".1", ".99")]
    return any(both.contains(version) for version in ("0", *filter(_is_release, nearby)))


def _is_release(version: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(\.[0-9]+)*(\.post[0-9]+)?(\+[a-z0-9.]+)?", version))
