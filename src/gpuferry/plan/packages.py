"""Adjusting a list of requirements: for `--with`, and for a GPU."""

from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuferry.plan.needs.lines import name_of, parse_requirement

# What TensorFlow 2.5 to 2.14 load, as wheels. Their own `and-cuda` is absent or does not resolve.
_CUDA_11 = (
    "nvidia-cublas-cu11==11.11.3.6",
    "nvidia-cuda-cupti-cu11==11.8.87",
    "nvidia-cuda-nvcc-cu11==11.8.89",
    "nvidia-cuda-nvrtc-cu11==11.8.89",
    "nvidia-cuda-runtime-cu11==11.8.89",
    "nvidia-cudnn-cu11==8.7.0.84",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.3.0.86",
    "nvidia-cusolver-cu11==11.4.1.48",
    "nvidia-cusparse-cu11==11.7.5.86",
)
# What 2.15.0 loads. Its `and-cuda` also pins a TensorRT that cannot be installed.
_CUDA_12_2 = (
    "nvidia-cublas-cu12==12.2.5.6",
    "nvidia-cuda-cupti-cu12==12.2.142",
    "nvidia-cuda-nvcc-cu12==12.2.140",
    "nvidia-cuda-nvrtc-cu12==12.2.140",
    "nvidia-cuda-runtime-cu12==12.2.140",
    "nvidia-cudnn-cu12==8.9.4.25",
    "nvidia-cufft-cu12==11.0.8.103",
    "nvidia-curand-cu12==10.3.3.141",
    "nvidia-cusolver-cu12==11.5.2.141",
    "nvidia-cusparse-cu12==12.1.2.141",
    "nvidia-nvjitlink-cu12==12.2.140",
)


def with_extras(requirements: Sequence[str], extras: Sequence[str]) -> list[str]:
    """Add `--with` requirements. One that names a version replaces the project's own."""
    parsed = [parse_requirement(extra, "--with") for extra in extras]
    replaced = {canonicalize_name(r.name) for r in parsed if r.specifier or r.url}
    kept = [line for line in requirements if name_of(line) not in replaced]
    return [*kept, *map(str, parsed)]


def with_cuda(requirements: Sequence[str]) -> tuple[list[str], list[str]]:
    """Make TensorFlow and JAX bring their CUDA libraries, as PyTorch does by itself."""
    result, warnings = list(requirements), []
    names = {name_of(line) for line in requirements}
    for index, line in enumerate(requirements):
        if name_of(line) == "tensorflow-cpu":
            warnings.append(
                "tensorflow-cpu cannot use the GPU; require tensorflow, or use --gpus 0"
            )
        if name_of(line) not in ("tensorflow", "jax"):
            continue
        requirement = Requirement(line)
        if any("cuda" in extra for extra in requirement.extras):
            continue
        if name_of(line) == "jax":
            requirement.extras.add("cuda12")
        elif _allows_minor(requirement, range(15, 100), first_patch=1):
            requirement.extras.add("and-cuda")
        elif requirement.specifier.contains("2.15.0"):
            result += [wheel for wheel in _CUDA_12_2 if name_of(wheel) not in names]
        elif _allows_minor(requirement, range(5, 15), first_patch=0):
            result += [wheel for wheel in _CUDA_11 if name_of(wheel) not in names]
        else:
            warnings.append(f"no CUDA wheels fit {line}; it needs the host's own, through --setup")
        result[index] = str(requirement)
    return result, warnings


def _allows_minor(requirement: Requirement, minors: range, first_patch: int) -> bool:
    versions = (
        f"2.{minor}.{patch}"
        for minor in minors
        for patch in range(first_patch if minor == minors[0] else 0, 6)
    )
    return any(requirement.specifier.contains(version) for version in versions)
