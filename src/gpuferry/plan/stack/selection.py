"""Lists each framework's builds, and picks the newest that suits the user and the machine."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from itertools import product
from typing import NamedTuple

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.plan.stack.builds import Build, Machine, numbers, table
from gpuferry.plan.stack.requested import Requested

# The day before tensorflow-metadata began to need a protobuf that these releases cannot use.
_LAST_DAY_OF_PROTOBUF_4 = "2025-01-26"
_FIRST_ON_PROTOBUF_5 = (2, 18)
# 2.19 and 2.20 are known to fail on Blackwell. Later ones have no code for it either.
_MAY_WORK_ON_BLACKWELL = (2, 21)
_BLACKWELL = ("10.0", "12.1")
LAST_CUDNN_FOR_OLD_GPUS = "9.10.2.21"


class Selection(NamedTuple):
    builds: Sequence[Build]
    beyond_tables: Sequence[str]  # frameworks whose wanted release the tables do not have
    reasons: Sequence[str]


def select(requested: Requested, machine: Machine) -> Selection:
    fitting, beyond_tables = [], []
    reasons: list[str] = []
    for framework in filter(requested.__contains__, BUILDS):
        admitted = [build for build in BUILDS[framework](machine) if requested.admits(build)]
        if requested.is_from_url(framework) or not admitted:
            beyond_tables.append(framework)
            continue
        objections = [build.objection(machine) or requested.conflict(build) for build in admitted]
        if all(objections):
            nearest = _nearest_miss(admitted, machine)
            objection = objections[admitted.index(nearest)]
            raise FerryError(str(objection), _hint(nearest, requested, machine))
        fitting.append(
            [b for b, objection in zip(admitted, objections, strict=True) if not objection]
        )
        reasons += filter(None, objections[:1])
    for builds in product(*fitting):
        if common_pythons(builds, requested) and (not machine.on_gpu or _share_cuda(builds)):
            return Selection(builds, beyond_tables, reasons)
    names = " and ".join(str(builds[0]) for builds in fitting)
    raise FerryError(
        f"{names} cannot share one Python, CUDA and cuDNN on {machine.name}",
        "looser versions, or the CPU build of one of them, such as tensorflow-cpu",
    )


def common_pythons(builds: Sequence[Build], requested: Requested) -> list[int]:
    everyones = [requested.pythons_for(build) for build in builds]
    return [minor for minor in range(6, 30) if all(minor in pythons for pythons in everyones)]


def _share_cuda(builds: Sequence[Build]) -> bool:
    """Say whether the builds can load the same CUDA and cuDNN.

    CUDA's major versions ship the same cuDNN file, and PyTorch pins the one that all will load.
    """
    if len({numbers(build.cuda)[0] for build in builds}) > 1:
        return False
    cudnns = {build.framework: numbers(build.cudnn) for build in builds if build.cudnn}
    if len({cudnn[0] for cudnn in cudnns.values()}) > 1:
        return False
    return "torch" not in cudnns or cudnns["torch"] == max(cudnns.values())


def _nearest_miss(refused: Sequence[Build], machine: Machine) -> Build:
    """Pick the build to name in the error, preferably the one that needs the oldest driver."""
    suited = [build for build in refused if not build.objection(machine._replace(driver=None))]
    least = min(suited, key=lambda b: numbers(b.least_driver(machine.capabilities)), default=None)
    return least if least and least.objection(machine) else (suited or refused)[0]


def _hint(refused: Build, requested: Requested, machine: Machine) -> str:
    if not refused.objection(machine) and not requested.pythons_for(refused):
        return f"--python 3.{refused.pythons[1]}, or another version of {refused.framework}"
    if not refused.objection(machine):
        return f"loosen that pin, or the one on {refused.framework}"
    builds = BUILDS[refused.framework](machine)
    other = next((b for b in builds if not (b.objection(machine) or requested.conflict(b))), None)
    ways = [f"--with '{other.framework}=={other.version}'"] if other else []
    ways += ["--on another host", "--python with an environment that works there"]
    ways += ["--gpus 0 for the CPU"] if machine.on_gpu else []
    return ", or ".join(ways)


def needs_old_cudnn(machine: Machine) -> bool:
    """Say whether the GPU may be below capability 7.5, which later cuDNN releases dropped."""
    return machine.on_gpu and min(map(numbers, machine.capabilities), default=()) < (7, 5)


def tensorflow(machine: Machine) -> Iterator[Build]:
    content = table("tensorflow")
    for series in reversed(content["series"]):
        own_extra = {"cuda": series["built_with"], "extra": "and-cuda"}
        libraries = content["libraries"].get(series.get("libraries"), own_extra)
        cudnn_wheel = series.get("cudnn_wheel")
        cudnn = (
            cudnn_wheel.partition("==")[2]
            if cudnn_wheel
            else libraries.get("cudnn", series["cudnn"])
        )
        least, greatest = table("cuda")["capabilities"][libraries["cuda"]]
        for release in reversed(series["releases"]):
            build = Build(
                framework="tensorflow",
                **_release(release),
                cuda=libraries["cuda"],
                cudnn=".".join(cudnn.split(".")[:2]),
                capabilities=(series.get("machine_code", [least])[0], greatest),
                built_with=(series["built_with"], series["cudnn"]),
                machine_code=series.get("machine_code"),
                companions={k: series[k] for k in ("keras", "numpy", "protobuf") if k in series},
                package=series.get("package"),
                extra=libraries.get("extra"),
                wheels=[*libraries.get("wheels", ()), *filter(None, [cudnn_wheel])],
                conda=libraries.get("conda", ()),
                as_of=_resolve_as_of(release),
                tensorrt=series.get("tensorrt"),
            )
            is_blackwell = any(numbers(c) >= numbers(_BLACKWELL[0]) for c in machine.capabilities)
            may_work = numbers(build.version) >= _MAY_WORK_ON_BLACKWELL
            yield _for_blackwell(build) if is_blackwell and may_work else build


def pytorch(machine: Machine) -> Iterator[Build]:
    """Yield PyTorch's builds, PyPI's first, since a site may not reach PyTorch's own index."""
    content = table("pytorch")
    for from_pypi in (True, False):
        for series in reversed(content["series"]):
            capabilities = {**content["capabilities"], **series.get("capabilities", {})}
            for release in reversed(series["releases"]):
                for cuda in series["cuda"][:1] if from_pypi else series["cuda"][1:]:
                    yield Build(
                        framework="torch",
                        **_release(release),
                        cuda=cuda,
                        cudnn=series["cudnn"] if from_pypi else series["cudnn"].partition(".")[0],
                        capabilities=capabilities[cuda],
                        processors=("x86_64",) if from_pypi else ("x86_64", "aarch64"),
                        companions={"numpy": "<2"} if numbers(series["name"]) < (2, 3) else {},
                        torch_backend=None if from_pypi else f"cu{cuda.replace('.', '')}",
                    )


def jax(machine: Machine) -> Iterator[Build]:
    content = table("jax")
    for release in reversed(content["releases"]):
        for build in content["builds"]:
            if numbers(release["version"]) >= numbers(build["since"]):
                pins_cudnn = build["cuda"] == "12" and needs_old_cudnn(machine)
                yield Build(
                    framework="jax",
                    **_release(release),
                    cuda=build["cuda"],
                    cudnn="9.10" if pins_cudnn else "9",
                    built_with=(f"{build['cuda']}.0", "9.0"),
                    capabilities=build["capabilities"],
                    processors=("x86_64", "aarch64"),
                    extra=f"cuda{build['cuda']}",
                    wheels=[f"nvidia-cudnn-cu12=={LAST_CUDNN_FOR_OLD_GPUS}"] if pins_cudnn else [],
                )


BUILDS: dict[str, Callable[[Machine], Iterator[Build]]] = {
    "tensorflow": tensorflow,
    "torch": pytorch,
    "jax": jax,
}


def _release(release: Json) -> Json:
    return {"version": release["version"], "pythons": release["python"], "glibc": release["glibc"]}


def _resolve_as_of(release: Json) -> str | None:
    """Return the date as of which to resolve an old TensorFlow, which today's packages break."""
    if "date" in release:
        return (date.fromisoformat(release["date"]) + timedelta(days=60)).isoformat()
    return _LAST_DAY_OF_PROTOBUF_4 if numbers(release["version"]) < _FIRST_ON_PROTOBUF_5 else None


def _for_blackwell(build: Build) -> Build:
    return build._replace(
        cuda="12.9",
        cudnn="9",
        capabilities=(build.capabilities[0], _BLACKWELL[1]),
        wheels=["nvidia-cuda-runtime-cu12==12.9.*", "nvidia-cuda-nvcc-cu12==12.9.*"],
        caveat=f"{build} has no code for Blackwell; the driver must compile it, which may fail",
    )
