"""The types from which a stack is chosen: a machine, a framework's build, and the choice."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.plan import Stack
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles

# The 3.x to use if the host's Python does not fit: the newest with wheels for nearly everything.
USUAL_PYTHON = 12

PYTHON = "python"  # the name in a `FrameworkBounds` that is about Python itself

_FIRST_GPU_OF_CUDA_13 = (7, 5)
_MANYLINUX_THAT_UV_KNOWS = (17, 28, *range(31, 41))


class Machine(NamedTuple):
    """What limits the builds that a machine can run. An unknown fact is None or empty."""

    name: str
    on_gpu: bool
    driver: str | None = None
    capabilities: Sequence[str] = ()  # of every GPU that the job might get
    glibc: str | None = None
    processor: str = "x86_64"
    python: str | None = None


class FrameworkBounds(NamedTuple):
    """A framework that the job's packages resolve to, and the releases of it that they allow.

    With the name `PYTHON`, it is the newest Python for which the pin in `via` has a wheel.
    """

    name: str
    newest: str
    via: Sequence[str] = ()  # the packages that require it
    above: str | None = None  # those packages rule out this release and all earlier ones

    @property
    def requirement(self) -> str:
        return f"{self.name}<={self.newest}" + (f",>{self.above}" if self.above else "")


class Resolution(NamedTuple):
    """What resolving a job's requirements has shown."""

    frameworks: Sequence[FrameworkBounds] = ()
    error: str | None = None  # uv's error, if it could not finish


class Build(NamedTuple):
    """One way to install one release of a framework."""

    framework: str
    version: str
    pythons: Sequence[int]  # the oldest and newest 3.x
    glibc: str
    published: str  # the day
    cuda: str  # as it will be installed
    cudnn: str | None
    capabilities: Sequence[str]  # the least and the greatest compute capability
    built_with: tuple[str, str] | None = None  # CUDA and cuDNN, if the build can use a site's own
    machine_code: Sequence[str] | None = None  # capabilities with machine code; None means all
    # By capability, the PTX version that the driver must compile for that GPU and later ones.
    ptx: Mapping[str, str] = {}
    processors: Sequence[str] = ("x86_64",)  # the processors with GPU wheels
    companions: Mapping[str, str] = {}  # the versions that it allows of other packages
    released_with: Mapping[str, str] = {}  # the versions of other packages that work with it
    # The newest 3.x with torchvision and torchaudio wheels, if torch itself supports later ones.
    libraries_python: int | None = None
    package: str | None = None
    extra: str | None = None
    wheels: Sequence[str] = ()
    conda: Sequence[str] = ()
    torch_backend: str | None = None
    as_of: str | None = None  # the day as of which to resolve other packages, if today's break it
    tensorrt: str | None = None
    caveat: str | None = None

    def __str__(self) -> str:
        backend = f"+{self.torch_backend}" if self.torch_backend else ""
        variant = f"[{self.extra}]" if self.framework == "jax" else ""
        return f"{self.framework}{variant} {self.version}{backend}"

    def objection(self, machine: Machine) -> str | None:
        """Return what this build needs and the machine lacks, or None if it fits."""
        if machine.glibc and numbers(machine.glibc) < numbers(self.glibc):
            return (
                f"{self} needs glibc {self.glibc} or newer, and {machine.name} has {machine.glibc}"
            )
        if not machine.on_gpu:
            return None
        if machine.processor not in self.processors:
            return (
                f"{self} has no GPU build for the {machine.processor} processor of {machine.name}"
            )
        least, greatest = self.capabilities
        for capability in machine.capabilities:
            if not numbers(least) <= numbers(capability) <= numbers(greatest):
                return (
                    f"{self} needs a GPU of compute capability {least} to {greatest}, "
                    f"and {machine.name} has {capability}"
                )
            if not self.has_machine_code_for(capability) and not self._ptx_for(capability):
                return f"{self} needs another GPU than {machine.name}'s, of capability {capability}"
        driver = self.least_driver(machine.capabilities)
        if machine.driver and is_older(machine.driver, driver):
            why = " to compile code for this GPU" if driver != self.least_driver(()) else ""
            return (
                f"{self} needs NVIDIA driver {driver} or newer{why}, "
                f"and {machine.name} has {machine.driver}"
            )
        return None

    def least_driver(self, capabilities: Sequence[str]) -> str:
        cuda = table("cuda")
        major = self.cuda.partition(".")[0]
        drivers = [cuda["compatible_drivers"].get(major) or cuda["drivers"][self.cuda]]
        for capability in filterfalse(self.has_machine_code_for, capabilities):
            drivers += [cuda["drivers"][cuda["ptx"][ptx]] for ptx in self._ptx_for(capability)]
        return str(max(drivers, key=numbers))

    def has_machine_code_for(self, capability: str) -> bool:
        """Say whether the build has code for this GPU, or an earlier one of its generation."""
        return self.machine_code is None or any(
            numbers(code)[0] == numbers(capability)[0] and numbers(code) <= numbers(capability)
            for code in self.machine_code
        )

    def _ptx_for(self, capability: str) -> list[str]:
        return [ptx for gpu, ptx in self.ptx.items() if numbers(gpu) <= numbers(capability)]


@cache
def table(name: str) -> Json:
    return textfiles.read_toml(Path(__file__).with_name("tables") / f"{name}.toml")


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def is_older(driver: str, than: str) -> bool:
    """Compare two drivers' versions. A bare `520` stands for that whole branch."""
    return numbers(driver) < numbers(than)[: len(numbers(driver))]


def newest_cuda(driver: str | None, capabilities: Sequence[str]) -> str | None:
    """Return the newest CUDA whose code both the driver and the GPUs can run."""
    has_old_gpu = any(numbers(capability) < _FIRST_GPU_OF_CUDA_13 for capability in capabilities)
    fitting = [
        cuda
        for cuda, least in table("cuda")["drivers"].items()
        if driver and not is_older(driver, least) and not (has_old_gpu and numbers(cuda) >= (13,))
    ]
    return max(fitting, key=numbers, default=None)


def uv_platform(processor: str, glibc: str | None) -> str:
    """Return uv's name for the newest platform that fits `glibc`, which is 2.28 if unknown."""
    minor = max(numbers(glibc or "2.28")[1], _MANYLINUX_THAT_UV_KNOWS[0])
    return f"{processor}-manylinux_2_{max(m for m in _MANYLINUX_THAT_UV_KNOWS if m <= minor)}"


class Choice(NamedTuple):
    """The stack that a job gets, with the reasons that `ferry env` shows."""

    stack: Stack
    frameworks: Sequence[str] = ()
    reasons: Sequence[str] = ()
    warnings: Sequence[str] = ()
    versions: Mapping[str, str] = {}  # by framework, for those that the tables list
    cuda: str | None = None
    cudnn: str | None = None
    site_cuda: str | None = None  # the oldest CUDA that a site's modules may provide
    site_cudnn: str | None = None

    @property
    def framework(self) -> str | None:
        return next(iter(self.frameworks), None)

    @property
    def version(self) -> str | None:
        return next(iter(self.versions.values()), None)
