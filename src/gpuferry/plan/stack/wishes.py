"""What the user's requirements allow, as far as planning has to know."""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuferry.plan.needs.lines import name_of, parse_requirement
from gpuferry.plan.stack.builds import Build, Machine, numbers


class Wishes:
    def __init__(
        self, lines: Sequence[str], constraints: Sequence[str], python: str | None, machine: Machine
    ) -> None:
        self.python = python
        self._environment = {
            "sys_platform": "linux",
            "platform_system": "Linux",
            "os_name": "posix",
            "platform_machine": machine.processor,
            **dict.fromkeys(["python_version", "python_full_version"], machine.python or "3.12"),
        }
        self._required = self._by_name(lines)
        self._constrained = self._by_name([line.partition(" --hash")[0] for line in constraints])

    def __contains__(self, name: str) -> bool:
        return name in self._required

    def names(self) -> list[str]:
        return list(self._required)

    def specifier(self, name: str) -> SpecifierSet:
        found = [*self._required.get(name, ()), *self._constrained.get(name, ())]
        return SpecifierSet(",".join(str(requirement.specifier) for requirement in found))

    def extras(self, name: str) -> set[str]:
        return {extra for requirement in self._required[name] for extra in requirement.extras}

    def is_from_url(self, name: str) -> bool:
        return any(requirement.url for requirement in self._required[name])

    def admits(self, build: Build) -> bool:
        """Whether the framework's own requirement does."""
        local = f"+cu{build.cuda.replace('.', '')}" if build.framework == "torch" else ""
        named_cuda = re.findall(r"cuda(\d+)", " ".join(self.extras(build.framework)))
        return self.specifier(build.framework).contains(build.version + local) and all(
            build.cuda.startswith(major) for major in named_cuda
        )

    def pythons_for(self, build: Build) -> list[int]:
        oldest, newest = build.pythons
        return [minor for minor in range(oldest, newest + 1) if allows_python(self.python, minor)]

    def conflict(self, build: Build) -> str | None:
        """What else the user asked for that `build` cannot live with."""
        if not self.pythons_for(build):
            oldest, newest = build.pythons
            return f"{build} needs Python 3.{oldest} to 3.{newest}, not {self.python}"
        for name, allowed in build.companions.items():
            if (wanted := self.specifier(name)) and not overlap(wanted, SpecifierSet(allowed)):
                return f"{build} needs {name}{allowed}, not {name}{wanted}"
        return None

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
    return [*kept, *map(str, parsed)]


def allows_python(wish: str | None, minor: int) -> bool:
    if wish and wish[0].isdigit():
        return numbers(wish)[:2] in ((3,), (3, minor))
    return overlap(SpecifierSet(wish or ""), SpecifierSet(f"==3.{minor}.*"))


def overlap(one: SpecifierSet, other: SpecifierSet) -> bool:
    """Whether some version meets both. If one does, one at or just past a bound does."""
    both = one & other
    bounds = [clause.version.removesuffix(".*") for clause in both]
    nearby = [f"{bound}{tail}" for bound in bounds for tail in ("", ".1", ".99")]
    return any(both.contains(version) for version in ("0", *filter(_is_release, nearby)))


def _is_release(version: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(\.[0-9]+)*(\.post[0-9]+)?", version))
