"""Turns a sweep into a Slurm job array, and a batch script's own array into a sweep."""

import re
from itertools import groupby

from gpuferry.core.model.plan import Sweep
from gpuferry.core.model.slurm import Cluster
from gpuferry.core.system.errors import FerryError, UsageError

_TASK = "SLURM_ARRAY_TASK_ID"  # the name of the one value that such a sweep's trials have


def as_sweep(sweep: Sweep | None, array: str | None, cluster: Cluster) -> Sweep | None:
    """Return the sweep, or the one that the value of an `--array` directive stands for."""
    if array and sweep and list(sweep.names) != [_TASK]:
        raise UsageError("a sweep is a job array already", "leave out --array")
    sweep = sweep or (_from_array(array) if array else None)
    if sweep and max(tasks_of(sweep)) >= cluster.largest_array:
        raise FerryError(
            f"cluster {cluster.name} numbers the tasks of a job array only up to "
            f"{max(cluster.largest_array - 1, 0)}, and this one would go to {max(tasks_of(sweep))}",
            "several smaller sweeps",
        )
    return sweep


def tasks_of(sweep: Sweep) -> list[int]:
    if list(sweep.names) == [_TASK]:
        return [int(task) for [task] in sweep.rows]
    return list(range(1, len(sweep.rows) + 1))


def option_for(sweep: Sweep) -> str:
    runs = groupby(enumerate(tasks_of(sweep)), lambda pair: pair[1] - pair[0])
    ranges = ([task for _, task in run] for _, run in runs)
    tasks = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in ranges)
    return tasks + (f"%{sweep.max_parallel}" if sweep.max_parallel else "")


def _from_array(array: str) -> Sweep:
    ranges, _, limit = array.partition("%")
    parts = [
        re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d*))?)?", p)
        for p in ranges.strip("[]").split(",")
    ]
    tasks = {
        task
        for part in filter(None, parts)
        for task in range(int(part[1]), int(part[2] or part[1]) + 1, int(part[3] or 1))
    }
    if not (all(parts) and tasks and re.fullmatch(r"\d*", limit)):
        raise UsageError(f"--array={array} is not a list of tasks", "0-9, 1,3,5 or 0-15:4%2")
    return Sweep([_TASK], [[str(task)] for task in sorted(tasks)], int(limit or 0) or None)
