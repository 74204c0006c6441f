"""Finds the compilers and CUDA libraries that a job needs, and brings those a host lacks."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Callable, Iterator

from gpuferry.agent.env import linkage, site_modules
from gpuferry.agent.env.conda import Conda
from gpuferry.agent.env.environments import Environment, merged
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name

_COMPILERS = ("gxx=12", "make")  # every nvcc of CUDA 12 and 13 accepts this GCC
_NVCC = ("cuda-nvcc", "cuda-cudart-dev", "cuda-profiler-api", "ninja")
_FIRST_NVCC_ON_CONDA_FORGE = 12
_SITE_TOOLKITS = "/usr/local/cuda*/bin/nvcc"
_MODULE_HINT = "--module with the site's CUDA, or --env CUDA_HOME=PATH"
# Conda packages by the start of a library's name. Others are `libNAME`, with headers in
# `libNAME-dev`.
_CONDA_NAMES = {
    "cudart": "cuda-cudart",
    "cupti": "cuda-cupti",
    "nvml": "cuda-nvml",
    "nvrtc": "cuda-nvrtc",
    "cublas": "libcublas",
    "cusparseLt": "cusparselt",
    "npp": "libnpp",
    "cudnn": "cudnn",
    "nccl": "nccl",
}
_OF_THE_DRIVER = ("cuda", "nvml")
# These are versioned apart from CUDA, and have no separate `-dev` package.
_APART_FROM_CUDA = ("cudnn", "nccl")
_DESCRIBE_HEADERS = (
    "import sys, sysconfig; print('%d.%d' % sys.version_info[:2], sysconfig.get_path('include'))"
)


def equip(
    job: Job, environment: Environment, pause: Callable[[float], None], note: Callable[[str], None]
) -> Environment:
    """Add what the job compiles with while it runs, and what its executables link."""
    wanted, compilers = job.plan.stack.toolchain, Compilers(job, Conda(job, pause, note), note)
    compilers.add(**environment.variables)
    try:
        if wanted.uses_nvcc or (wanted.for_gpu and "deepspeed" in environment.names):
            compilers.add_nvcc(environment)
        if "triton" in environment.names or wanted.runs_build:
            compilers.add_c_compiler(environment.python if environment.key else None)
        if wanted.links:
            compilers.add_linked_libraries()
    except FerryError as error:
        if wanted.is_essential:
            raise
        note(_as_warning(error))
    return environment._replace(variables=compilers.variables)


class Compilers:
    """Adds compilers one by one, and keeps the variables that lead to them."""

    def __init__(self, job: Job, conda: Conda, note: Callable[[str], None]) -> None:
        self._job = job
        self._wanted = job.plan.stack.toolchain
        self._conda = conda
        self._note = note
        self.variables = self._wanted.variables
        self.library_folders: list[str] = []  # the compiled code needs these to load
        self.is_for_gpu = self._wanted.for_gpu
        self.has_nvcc = False

    def add_c_compiler(self, python: str | None) -> bool:
        """Add a compiler and `python`'s headers where missing. Return whether any was added."""
        before = self.variables
        programs = ["cc", "c++", *(["make"] if self._wanted.runs_build else [])]
        if not all(map(self._which, programs)):
            self._use(self._install("a C compiler", *_COMPILERS))
        if python:
            self._add_headers(python)
        return self.variables != before

    def _add_headers(self, python: str) -> None:
        described = subprocess.check_output([python, "-Ic", _DESCRIBE_HEADERS], text=True)
        version, _, headers = described.strip().partition(" ")
        if not os.path.exists(f"{headers}/Python.h"):
            [found] = self._install("Python.h", f"python={version}").glob("include/python3*")
            self.add(CPATH=str(found))

    def add_nvcc(self, environment: Environment) -> None:
        """Add an nvcc for the job's GPUs, of the same major version as its framework's CUDA."""
        self._load_modules()
        exact = _cuda_of(environment) or self._wanted.framework_cuda
        if home := next(self._fitting_toolkits(exact), None):
            self.add(CUDA_HOME=home, CUDA_PATH=home, PATH=f"{home}/bin")
            if not self._which("c++"):
                self._use(self._install("a C compiler", *_COMPILERS))
        else:
            self._bring_nvcc(exact or self._wanted.driver_cuda or "12.9")
        # PyTorch's headers include those of the CUDA libraries in its wheels.
        wheels = environment.prefix.glob("lib/*/site-packages/nvidia/*/include")
        self.variables = merged({"CPATH": os.pathsep.join(map(str, wheels))}, self.variables)
        # Extensions then build for CUDA even on a login node with no GPU.
        self.add(FORCE_CUDA="1" if self._wanted.capabilities else "")
        self.has_nvcc = True

    def try_to_add_nvcc(self, environment: Environment) -> None:
        """Add nvcc for a build that may well do without, and only warn if there is none."""
        try:
            if not self.has_nvcc:
                self.add_nvcc(environment)
        except FerryError as error:
            self._note(_as_warning(error))

    def add_linked_libraries(self) -> None:
        if self._job.plan.modules:  # a site's modules may provide the libraries
            return
        folders = self._current().get("LD_LIBRARY_PATH", "").split(os.pathsep)
        if missing := [name for name in self._wanted.links if not linkage.host_has(name, folders)]:
            specs = _runtime_specs(missing)
            specs += [f"cuda-version<={cuda}"] if (cuda := self._wanted.driver_cuda) else []
            prefix = self._install(f"{', '.join(missing)} for its driver", *specs)
            self.add(LD_LIBRARY_PATH=f"{prefix}/lib")

    def _load_modules(self) -> None:
        plan = self._job.plan
        if names := site_modules.resolve(plan.modules, plan.cuda, plan.cudnn):
            self.add(**site_modules.variables_from(names))

    def _fitting_toolkits(self, exact: str | None) -> Iterator[str]:
        named = self._current().get("CUDA_HOME")
        found = [named and f"{named}/bin/nvcc", self._which("nvcc"), *glob(_SITE_TOOLKITS)]
        newest = _major(exact or self._wanted.driver_cuda or "99")
        for nvcc in filter(None, found):
            home = str(Path(nvcc).resolve().parents[1])
            with suppress(OSError, subprocess.CalledProcessError, IndexError):
                major = int(re.findall(r"release (\d+)", _output(nvcc, "--version"))[0])
                known = _output(nvcc, "--help")
                if (
                    (major == newest if exact else major <= newest)
                    and all(f"sm_{c.replace('.', '')}" in known for c in self._wanted.capabilities)
                    and all(self._has_library(home, name) for name in self._wanted.includes)
                ):
                    yield home

    def _has_library(self, home: str, name: str) -> bool:
        folders = [f"{home}/lib64", f"{home}/lib", "/usr/lib64", *glob("/usr/lib/*-linux-gnu")]
        folders += self._current().get("LD_LIBRARY_PATH", "").split(os.pathsep)
        return name in _OF_THE_DRIVER or any(os.path.exists(f"{f}/lib{name}.so") for f in folders)

    def _bring_nvcc(self, cuda: str) -> None:
        if _major(cuda) < _FIRST_NVCC_ON_CONDA_FORGE:
            raise FerryError(
                f"{host_name()} has no nvcc of CUDA {_major(cuda)}, and conda-forge's begin at "
                f"CUDA {_FIRST_NVCC_ON_CONDA_FORGE}",
                _MODULE_HINT,
            )
        libraries = sorted({_conda_name(name) for name in self._wanted.includes if name != "cuda"})
        headers = [name if name in _APART_FROM_CUDA else f"{name}-dev" for name in libraries]
        version = f"cuda-version>={_major(cuda)},<={cuda}"
        prefix = self._install(f"nvcc {cuda}", version, *_NVCC, *_COMPILERS, *headers)
        self._use(prefix)
        [target] = prefix.glob("targets/*")
        with suppress(FileExistsError):  # builds look in lib64, as NVIDIA's installer uses that
            (prefix / "lib64").symlink_to("lib")
        self.add(CUDA_HOME=str(prefix), CUDA_PATH=str(prefix), CPATH=f"{target}/include")
        self.add(LIBRARY_PATH=f"{target}/lib/stubs")

    def _use(self, prefix: Path) -> None:
        """Make the compilers of a conda prefix the job's."""
        # Debian's pyconfig.h includes a file from this folder, which conda's GCC does not search.
        multiarch = Path(f"/usr/include/{os.uname().machine}-linux-gnu")
        with suppress(FileExistsError):
            (prefix / "include" / multiarch.name).symlink_to(multiarch)
        self.add(PATH=f"{prefix}/bin", CC=f"{prefix}/bin/gcc", CXX=f"{prefix}/bin/g++")
        self.add(CPATH=f"{prefix}/include")
        self.add(LIBRARY_PATH=f"{prefix}/lib", LD_LIBRARY_PATH=f"{prefix}/lib")
        self.library_folders.append(f"{prefix}/lib")

    def _install(self, what: str, *specs: str) -> Path:
        try:
            return self._conda.tool_prefix(specs)
        except ToolFailed as failure:
            raise FerryError(
                f"{host_name()} lacks {what}, and conda-forge did not provide it:{failure.tail}",
                _MODULE_HINT if "cuda" in " ".join(specs) else "--module with the site's GCC",
            ) from None

    def add(self, **variables: str) -> None:
        self.variables = merged(self.variables, variables)

    def _current(self) -> dict[str, str]:
        return merged({**os.environ, **self._job.plan.variables}, self.variables)

    def _which(self, program: str) -> str | None:
        return shutil.which(program, path=self._current().get("PATH"))


def _as_warning(error: FerryError) -> str:
    return f"warning: {error.message}\n  if the job needs it, try: {error.hint}"


def _cuda_of(environment: Environment) -> str | None:
    """Return the version of the CUDA among the environment's packages, if it has one."""
    pins = "\n".join([*environment.packages, *environment.conda_packages])
    found = re.search(r"(?m)^(?:nvidia-cuda-runtime\S*==|cuda-cudart-)(\d+\.\d+)", pins)
    return found[1] if found else None


def _runtime_specs(sonames: list[str]) -> list[str]:
    """Return the conda packages with these libraries. Before CUDA 12, most were in one package."""
    majors = {_conda_name(name.split(".")[0][3:]): name.split(".")[2] for name in sonames}
    cuda = majors.get("cuda-cudart") or majors.get("libcublas")
    if cuda and int(cuda) < _FIRST_NVCC_ON_CONDA_FORGE:
        majors = {"cudatoolkit": cuda, **{n: majors[n] for n in _APART_FROM_CUDA if n in majors}}
    return [f"{name}={major}" for name, major in sorted(majors.items())]


def _conda_name(library: str) -> str:
    special = (name for start, name in _CONDA_NAMES.items() if library.startswith(start))
    return next(special, f"lib{library.lower()}")


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
