"""Defines what a job needs beside wheels: conda packages, compilers and CUDA libraries."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

CONDA_FORGE = "conda-forge"

# Without libcuda and libnvidia-*, which come with the driver.
CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cublasLt|cudnn|cufft|cupti|curand|cusolver|cusparse|cusparseLt"
    r"|nccl|npp[a-z]+|nvJitLink|nvjpeg|nvrtc)\.so\.[0-9.]+"
)

# micromamba is not on PyPI, but the conda ecosystem's own client library is.
_FETCH_MICROMAMBA = """
import asyncio, hashlib, io, os, sys, tarfile, tempfile, urllib.request, rattler, yaml
if sys.version_info >= (3, 10):
    import truststore; truststore.inject_into_ssl()
platform, target = sys.argv[1:]
settings = {}
for path in ("/etc/conda/.condarc", os.path.expanduser("~/.condarc"), os.getenv("CONDARC", "")):
    if os.path.isfile(path):
        settings.update(yaml.safe_load(open(path)) or {})
mirror = (settings.get("custom_channels") or {}).get("conda-forge") or settings.get("channel_alias")
channel = mirror.rstrip("/") + "/conda-forge" if mirror else "conda-forge"
with tempfile.TemporaryDirectory() as cache:
    ask = rattler.Gateway(cache_dir=cache).query
    found = asyncio.run(ask([channel], [platform], ["micromamba >=2"], recursive=False))
newest = max((r for r in found[0] if r.url.endswith(".tar.bz2")), key=lambda r: r.version)
archive = urllib.request.urlopen(newest.url).read()
assert hashlib.sha256(archive).digest() == newest.sha256
with open(target, "wb") as program:
    program.write(tarfile.open(fileobj=io.BytesIO(archive)).extractfile("bin/micromamba").read())
os.chmod(target, 0o700)
sys.stdout.flush(); os._exit(0)
"""


class CondaPackages(NamedTuple):
    """The part of a conda file that is installed from conda's channels, as conda's match specs."""

    packages: Sequence[str]
    pins: Sequence[str] = ()  # the file's other packages, which come from PyPI
    channels: Sequence[str] = (CONDA_FORGE,)
    is_export: bool = False  # the file lists all that one machine had, not the project's needs
    variables: Mapping[str, str] = {}


class Toolchain(NamedTuple):
    """What compiled code needs, and the GPUs that it is compiled for."""

    uses_nvcc: bool = False
    runs_build: bool = False  # the command calls a tool like `make`, and there is C or CUDA code
    is_essential: bool = False  # without nvcc, the program cannot start
    includes: Sequence[str] = ()  # CUDA libraries whose headers the code includes, like "cublas"
    links: Sequence[str] = ()  # CUDA libraries that the executables load, like "libcublas.so.12"
    for_gpu: bool = False
    capabilities: Sequence[str] = ()  # the known compute capabilities of the job's GPUs
    framework_cuda: str | None = None  # an extension must be compiled with this major version
    driver_cuda: str | None = None  # the newest CUDA that the driver and the GPUs can run

    @property
    def is_needed(self) -> bool:
        """Whether the job's own command may call a compiler, or load CUDA's libraries."""
        return bool(self.uses_nvcc or self.runs_build or self.links)

    @property
    def targets(self) -> list[str]:
        """The targets that code must be compiled for. A build for more targets also fits."""
        return ["gpu", *self.capabilities] if self.for_gpu else []

    @property
    def variables(self) -> dict[str, str]:
        """The variables that tell a build which GPUs to target, as it may run without a GPU."""
        libraries = ["nvidia-ml" if name == "nvml" else name for name in self.includes]
        variables = {
            "TORCH_CUDA_ARCH_LIST": ";".join(self.capabilities),
            "CUDAARCHS": ";".join(self.capabilities).replace(".", ""),
            "FERRY_LINK_FLAGS": " ".join(f"-l{name}" for name in libraries),
        }
        return {name: value for name, value in variables.items() if value}


def micromamba_fetcher(python: str, processor: str, target: str) -> list[str]:
    """Return the arguments with which uv downloads micromamba to `target`."""
    platform = "linux-64" if processor == "x86_64" else f"linux-{processor}"
    run = ["run", "--no-project", "--python", python, "--with", "py-rattler"]
    run += ["--with", "pyyaml", "--with", "truststore; python_version >= '3.10'"]
    return [*run, "python", "-Ic", _FETCH_MICROMAMBA, platform, target]
