"""Lists each framework's builds, and picks the newest that suits the user and the machine."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from itertools import product
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.plan.stack.builds import Build, Machine, numbers, table
from gpuferry.plan.stack.requested import Requested

# The day before tensorflow-metadata began to need a protobuf that these releases cannot use.
_LAST_DAY_OF_PROTOBUF_4 = "2025-01-26"
_FIRST_ON_PROTOBUF_5 = (2, 18)
_FIRST_WITH_FULL_BOUNDS = (2, 12)  # earlier releases lack bounds on packages that later broke them
# 2.19 and 2.20 are known to fail on Blackwell. Later ones have no code for it either.
_MAY_WORK_ON_BLACKWELL = (2, 21)
_FIRST_BLACKWELL = "10.0"
# The CUDA releases that know Blackwell, with the last GPU of each and the version of its PTX.
_CUDA_FOR_BLACKWELL = (("12.9", "12.1", "8.8"), ("12.8", "12.0", "8.7"))
_FOLLOW_PYTORCH = ("torchaudio", "torchcodec", "transformers")
LAST_CUDNN_FOR_OLD_GPUS = "9.10.2.21"


class Selection(NamedTuple):
    builds: Sequence[Build]
    beyond_tables: Sequence[str]  # frameworks whose wanted release the tables do not have
    reasons: Sequence[str]


def select(requested: Requested, machine: Machine) -> Selection:
    fitting, beyond_tables = [], []
    reasons: list[str] = []
    for framework in filter(requested.__contains__, BUILDS):
        admitted = _admitted(framework, requested, machine)
        later = [build for build in admitted if not requested.is_published(build)]
        admitted = [build for build in admitted if requested.is_published(build)]
        if requested.is_from_url(framework) or not (admitted or later):
            beyond_tables.append(framework)
            continue
        if not admitted:
            _require_older_than_tables(later, requested, machine)
            beyond_tables.append(framework)
            continue
        objections = [build.objection(machine) or requested.conflict(build) for build in admitted]
        if all(objections):
            nearest = _nearest_miss(admitted, machine)
            objection = objections[admitted.index(nearest)]
            ways = [*_later_day(later, requested, machine), _hint(nearest, requested, machine)]
            when = f"as of {requested.day}, " if later else ""
            raise FerryError(f"{when}{objection}", ", or ".join(ways))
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
        "looser versions"
        + (", or --with tensorflow-cpu if it only reads data" if "tensorflow" in requested else ""),
    )


def _admitted(framework: str, requested: Requested, machine: Machine) -> list[Build]:
    builds = [build for build in BUILDS[framework](machine) if requested.admits(build)]
    matching = list(filter(requested.goes_with, builds))
    # If the user pins the framework but the companions' pins do not match, let uv decide.
    return matching or (builds if requested.specifier(framework) else [])


def _require_older_than_tables(
    later: Sequence[Build], requested: Requested, machine: Machine
) -> None:
    """Refuse a day before all the builds that were asked for, unless an older release will do."""
    first = min(later, key=lambda build: build.published)
    oldest = min((build.version for build in BUILDS[first.framework](machine)), key=numbers)
    ways = _later_day(later, requested, machine) or [f"--as-of {first.published}"]
    if first.version != oldest or not requested.allows(first.framework, f"<{oldest}"):
        raise FerryError(
            f"the requirements need {first} or later, which was published on {first.published}, "
            f"after --as-of {requested.day}",
            f"{ways[0]}, or --with an older {first.framework}",
        )
    names_cuda = "cuda" in f"{requested.extras(first.framework)}{requested.specifier('jaxlib')}"
    is_deleted = first.framework == "jax" and str(requested.day) < first_day_of_jax(on_gpu=False)
    if is_deleted and not (machine.on_gpu or requested.specifier("jaxlib")):
        raise FerryError(
            f"PyPI no longer has a jaxlib as old as {requested.day}",
            f"--as-of {first_day_of_jax(on_gpu=False)}, the day of the oldest that it has",
        )
    if machine.on_gpu and not names_cuda:
        raise FerryError(
            f"ferry knows no GPU build of {first.framework} as old as {requested.day}; "
            f"its first is {first.version}, of {first.published}",
            f"{ways[0]}, or --python with an environment that works there",
        )


def first_day_of_jax(*, on_gpu: bool) -> str:
    """Return the earliest day as of which ferry can install JAX."""
    content = table("jax")
    return str(content["releases"][0]["date"] if on_gpu else content["first_day_on_pypi"])


def _later_day(later: Sequence[Build], requested: Requested, machine: Machine) -> list[str]:
    """Return the option for the first day on which one of these builds fits, if any does."""
    days = [b.published for b in later if not (b.objection(machine) or requested.conflict(b))]
    return [f"--as-of {min(days)}"] if days else []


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
    # JAX's metadata says which it needs, and uv enforces that.
    return "torch" not in cudnns or cudnns["torch"] >= cudnns.get("tensorflow", ())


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
    for_code = SpecifierSet(requested.of_code.get(refused.framework, ""))
    published = filter(requested.is_published, BUILDS[refused.framework](machine))
    builds = (build for build in published if for_code.contains(build.version))
    other = next((b for b in builds if not (b.objection(machine) or requested.conflict(b))), None)
    ways = [_options_to_get(other, requested)] if other else []
    if other and (dependents := requested.packages_requiring_newer(refused.framework)):
        ways = [f"a version of {' or '.join(dependents)} that allows {other}"]
    ways += ["--on another host", "--python with an environment that works there"]
    ways += ["--gpus 0 for the CPU"] if machine.on_gpu else []
    return ", or ".join(ways)


def _options_to_get(build: Build, requested: Requested) -> str:
    """Return the `--with` options that replace every pin which rules the build out."""
    versions = {build.framework: f"=={build.version}"}
    versions |= {k: v for k, v in build.released_with.items() if not requested.allows(k, v)}
    return " ".join(f"--with '{name}{allowed}'" for name, allowed in versions.items())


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
                ptx=series.get("ptx", {}),
                released_with=_released_with_tensorflow(series["name"]),
                companions={k: series[k] for k in ("keras", "numpy", "protobuf") if k in series},
                package=series.get("package"),
                extra=libraries.get("extra"),
                wheels=[*libraries.get("wheels", ()), *filter(None, [cudnn_wheel])],
                conda=libraries.get("conda", ()),
                as_of=_resolve_as_of(release),
                tensorrt=series.get("tensorrt"),
            )
            newest_gpu = max(map(numbers, machine.capabilities), default=())
            may_work = numbers(build.version) >= _MAY_WORK_ON_BLACKWELL
            if newest_gpu >= numbers(_FIRST_BLACKWELL) and may_work:
                yield from _for_blackwell(build)
            else:
                yield build


def _released_with_tensorflow(series: str) -> dict[str, str]:
    same = dict.fromkeys(("tensorflow-text", "tf-keras"), f"=={series}.*")
    # Keras 2.4 names no TensorFlow, and refuses at import any before 2.2.
    return {**same, "keras": "<2.4"} if numbers(series) < (2, 2) else same


def pytorch(machine: Machine) -> Iterator[Build]:
    """Yield PyTorch's builds, PyPI's first, since a site may not reach PyTorch's own index."""
    content = table("pytorch")
    for from_pypi in (True, False):
        for series in reversed(content["series"]):
            capabilities = {**content["capabilities"], **series.get("capabilities", {})}
            on_arm = series.get("aarch64") if from_pypi else None
            has_arm_build = on_arm if from_pypi else numbers(series["name"]) >= (2,)
            if on_arm and machine.processor == "aarch64":
                capabilities[series["cuda"][0]] = on_arm
            libraries = {name: series[name] for name in _FOLLOW_PYTORCH if name in series}
            for release in reversed(series["releases"]):
                for cuda in series["cuda"][:1] if from_pypi else series["cuda"][1:]:
                    yield Build(
                        framework="torch",
                        **_release(release),
                        cuda=cuda,
                        cudnn=series["cudnn"] if from_pypi else _other_builds_cudnn(series),
                        capabilities=capabilities[cuda],
                        processors=("x86_64", "aarch64") if has_arm_build else ("x86_64",),
                        companions={"numpy": "<2"} if numbers(series["name"]) < (2, 3) else {},
                        released_with={**libraries, "torchvision": release["torchvision"]},
                        libraries_python=series.get("libraries_python"),
                        torch_backend=None if from_pypi else f"cu{cuda.replace('.', '')}",
                    )


def _other_builds_cudnn(series: Json) -> str | None:
    """Return the cuDNN major version of the non-PyPI builds: from 1.13 on, the same as PyPI's."""
    return series["cudnn"].partition(".")[0] if numbers(series["name"]) >= (1, 13) else None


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
                    released_with={"jaxlib": f"=={release['version']}"},
                    extra=f"cuda{build['cuda']}",
                    wheels=[f"nvidia-cudnn-cu12=={LAST_CUDNN_FOR_OLD_GPUS}"] if pins_cudnn else [],
                )


BUILDS: dict[str, Callable[[Machine], Iterator[Build]]] = {
    "tensorflow": tensorflow,
    "torch": pytorch,
    "jax": jax,
}


def _release(release: Json) -> Json:
    fields = {"version": "version", "pythons": "python", "glibc": "glibc", "published": "date"}
    return {field: release[key] for field, key in fields.items()}


def _resolve_as_of(release: Json) -> str | None:
    """Return the date as of which to resolve an old TensorFlow, which today's packages break."""
    if numbers(release["version"]) < _FIRST_WITH_FULL_BOUNDS:
        return (date.fromisoformat(release["date"]) + timedelta(days=60)).isoformat()
    return _LAST_DAY_OF_PROTOBUF_4 if numbers(release["version"]) < _FIRST_ON_PROTOBUF_5 else None


def _for_blackwell(build: Build) -> Iterator[Build]:
    """Yield the build with each CUDA whose compiler knows Blackwell. The driver must match it."""
    for cuda, last_gpu, ptx in _CUDA_FOR_BLACKWELL:
        yield build._replace(
            cuda=cuda,
            cudnn="9",
            capabilities=(build.capabilities[0], last_gpu),
            ptx={**build.ptx, _FIRST_BLACKWELL: ptx},
            wheels=[f"nvidia-cuda-{part}-cu12=={cuda}.*" for part in ("runtime", "nvcc")],
            caveat=f"{build} has no code for Blackwell; the driver must compile it, which may fail",
        )
