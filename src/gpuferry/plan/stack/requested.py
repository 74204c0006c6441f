"""What the user's requirements allow, as far as planning has to know."""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuferry.plan.needs.requirements import name_of, parse_requirement
from gpuferry.plan.stack.builds import Build, Machine, numbers

_TORCHVISION_OF_TORCH_2 = 15
_LAST_PYTHON_OF_TENSORRT_8_5 = 10


class Requested:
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
        limits = [line.partition(" --hash")[0] for line in constraints]
        self._constrained = self._by_name([*limits, *filter(None, map(_tied_framework, lines))])

    def __contains__(self, name: str) -> bool:
        return name in self._required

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
        oldest, newest = self._python_range(build)
        return [minor for minor in range(oldest, newest + 1) if allows_python(self.python, minor)]

    def conflict(self, build: Build) -> str | None:
        """What else the user asked for that `build` cannot live with."""
        if not self.pythons_for(build):
            oldest, newest = self._python_range(build)
            return f"{build} needs Python 3.{oldest} to 3.{newest}, not {self.python}"
        for name, allowed in build.companions.items():
            if (wanted := self.specifier(name)) and not overlap(wanted, SpecifierSet(allowed)):
                return f"{build} needs {name}{allowed}, not {name}{wanted}"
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


def _tied_framework(line: str) -> str | None:
    """Some packages are released in step with a framework, so that their pin is also its pin."""
    pin = re.fullmatch(r"[\w.-]+ *== *(\d+)\.(\d+)(\.\d+)?\S*", line)
    if not pin:
        return None
    name, major, minor = name_of(line), int(pin[1]), int(pin[2])
    if name in ("tensorflow-text", "tf-keras"):
        return f"tensorflow=={major}.{minor}.*"
    if name == "torchvision" and minor >= _TORCHVISION_OF_TORCH_2:
        patch = int((pin[3] or ".0")[1:]) - (minor == _TORCHVISION_OF_TORCH_2)  # it began at 0.15.1
        return f"torch==2.{minor - _TORCHVISION_OF_TORCH_2}.{patch}.*"
    if name == "jaxlib":
        return f"jax=={major}.{minor}{pin[3] or ''}.*"
    return None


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
