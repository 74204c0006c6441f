"""One way to install a framework, and whether it suits a machine."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.plan import Stack
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles


class Machine(NamedTuple):
    """None, or no capabilities, where that is not known."""

    name: str
    on_gpu: bool
    driver: str | None = None
    capabilities: Sequence[str] = ()  # of every GPU that the job might get
    glibc: str | None = None
    processor: str = "x86_64"
    python: str | None = None


class Build(NamedTuple):
    framework: str
    version: str
    pythons: Sequence[int]  # the oldest and newest 3.x
    glibc: str
    cuda: str  # as it will be installed
    cudnn: str | None
    capabilities: Sequence[str]  # the least and the greatest
    built_with: tuple[str, str] | None = None  # CUDA and cuDNN, if it can use a site's
    machine_code: Sequence[str] | None = None  # None: for all of `capabilities`
    processors: Sequence[str] = ("x86_64",)  # for which it has GPU wheels
    companions: Mapping[str, str] = {}  # what it allows of other packages
    package: str | None = None
    extra: str | None = None
    wheels: Sequence[str] = ()
    conda: Sequence[str] = ()
    torch_backend: str | None = None
    as_of: str | None = None
    tensorrt: str | None = None
    caveat: str | None = None

    def __str__(self) -> str:
        backend = f"+{self.torch_backend}" if self.torch_backend else ""
        variant = f"[{self.extra}]" if self.framework == "jax" else ""
        return f"{self.framework}{variant} {self.version}{backend}"

    def objection(self, machine: Machine) -> str | None:
        """What it needs and the machine lacks."""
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
        compatible: str | None = cuda["compatible_drivers"].get(self.cuda.partition(".")[0])
        if compatible and all(map(self.has_machine_code_for, capabilities)):
            return compatible
        return str(cuda["drivers"][self.cuda])

    def has_machine_code_for(self, capability: str) -> bool:
        """Machine code also runs on later GPUs of its own generation."""
        return self.machine_code is None or any(
            numbers(code)[0] == numbers(capability)[0] and numbers(code) <= numbers(capability)
            for code in self.machine_code
        )


@cache
def table(name: str) -> Json:
    return textfiles.read_toml(Path(__file__).with_name("tables") / f"{name}.toml")


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def is_older(driver: str, than: str) -> bool:
    """A bare `520` stands for that whole branch."""
    return numbers(driver) < numbers(than)[: len(numbers(driver))]


class Choice(NamedTuple):
    stack: Stack
    frameworks: Sequence[str] = ()
    reasons: Sequence[str] = ()
    warnings: Sequence[str] = ()
    version: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    site_cuda: str | None = None  # the least that a site's modules must offer
    site_cudnn: str | None = None

    @property
    def framework(self) -> str | None:
        return next(iter(self.frameworks), None)
