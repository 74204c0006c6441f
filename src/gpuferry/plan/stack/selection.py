"""Picking one build of each framework: the newest that suits the user and the machine."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from gpuferry.core.system.errors import FerryError
from gpuferry.plan.stack.builds import Build, Machine, numbers
from gpuferry.plan.stack.frameworks import BUILDS
from gpuferry.plan.stack.requested import Requested


class Selection(NamedTuple):
    builds: Sequence[Build]
    beyond_tables: Sequence[str]  # frameworks whose wanted release the tables do not have
    reasons: Sequence[str]


def select(wishes: Requested, machine: Machine) -> Selection:
    fitting, beyond_tables = [], []
    reasons: list[str] = []
    for framework in filter(wishes.__contains__, BUILDS):
        admitted = [build for build in BUILDS[framework](machine) if wishes.admits(build)]
        if wishes.is_from_url(framework) or not admitted:
            beyond_tables.append(framework)
            continue
        objections = [build.objection(machine) or wishes.conflict(build) for build in admitted]
        if all(objections):
            nearest = _nearest_miss(admitted, machine)
            objection = objections[admitted.index(nearest)]
            raise FerryError(str(objection), _ways_out(nearest, wishes, machine))
        fitting.append(
            [b for b, objection in zip(admitted, objections, strict=True) if not objection]
        )
        reasons += filter(None, objections[:1])
    for builds in product(*fitting):
        if common_pythons(builds, wishes) and (not machine.on_gpu or _share_cuda(builds)):
            return Selection(builds, beyond_tables, reasons)
    names = " and ".join(str(builds[0]) for builds in fitting)
    raise FerryError(
        f"{names} cannot share one Python, CUDA and cuDNN on {machine.name}",
        "looser versions, or the CPU build of one of them, such as tensorflow-cpu",
    )


def common_pythons(builds: Sequence[Build], wishes: Requested) -> list[int]:
    everyones = [wishes.pythons_for(build) for build in builds]
    return [minor for minor in range(6, 30) if all(minor in pythons for pythons in everyones)]


def _share_cuda(builds: Sequence[Build]) -> bool:
    """CUDA's majors ship the same cuDNN file, and PyTorch pins the one that all will load."""
    if len({numbers(build.cuda)[0] for build in builds}) > 1:
        return False
    cudnns = {build.framework: numbers(build.cudnn) for build in builds if build.cudnn}
    if len({cudnn[0] for cudnn in cudnns.values()}) > 1:
        return False
    return "torch" not in cudnns or cudnns["torch"] == max(cudnns.values())


def _nearest_miss(refused: Sequence[Build], machine: Machine) -> Build:
    """Of those that only the driver stands in the way of, the one that asks the least of it."""
    suited = [build for build in refused if not build.objection(machine._replace(driver=None))]
    least = min(suited, key=lambda b: numbers(b.least_driver(machine.capabilities)), default=None)
    return least if least and least.objection(machine) else (suited or refused)[0]


def _ways_out(refused: Build, wishes: Requested, machine: Machine) -> str:
    if not refused.objection(machine) and not wishes.pythons_for(refused):
        return f"--python 3.{refused.pythons[1]}, or another version of {refused.framework}"
    if not refused.objection(machine):
        return f"loosen that pin, or the one on {refused.framework}"
    builds = BUILDS[refused.framework](machine)
    other = next((b for b in builds if not (b.objection(machine) or wishes.conflict(b))), None)
    ways = [f"--with '{other.framework}=={other.version}'"] if other else []
    ways += ["--on another host", "--python with an environment that works there"]
    return ", or ".join(ways + ["--gpus 0 for the CPU"] * machine.on_gpu)
