"""What should be gone once the jobs have ended, and once `clean` has run."""

import re
from contextlib import suppress

from gpuferry.agent.store import error_log
from gpuferry.agent.store.root import Root
from tests.bed.waiting import eventually
from tests.drill import census

# What stays for the next job.
_ON_A_HOST = re.compile(
    r"agents/[\w-]+/.*|(claims/[\w-]+|queues/\w+/dispatcher)/\d+|queues/\w+/standings\.json"
    r"|(slurm|sightings)/([\w-]+/)*\w[^/]*\.json|cleaned/\w+|errors\.(log|old)"
)
_RAISED = re.compile(r"^(?:\w+Error|gpuferry\.).*", re.MULTILINE)
_DISK_FULL = "OSError: [Errno 28]"
_UNFINISHED = re.compile(r"(.*/)?(.*\.tmp|\.partial|\.ferry-partial)")


def still_going(ground):
    """A standby ends by itself after some minutes, and holds nothing."""
    found = [
        f"process {pid} ({role})"
        for pid, role in census.roles(ground.lab).items()
        if role != "standby"
    ]
    waiting = ground.cluster.run("squeue", "-h", "-o", "%i %T").splitlines()
    return found + [f"Slurm job {job}" for job in waiting]


def in_ledger(ledger):
    return [f"ledger entry {path.name}" for path in ledger.glob("*/*")]


def on_host(root):
    jobs = list(root.glob("jobs/*"))
    others = (path for path in root.rglob("*") if not path.is_relative_to(root / "jobs"))
    names = (str(path.relative_to(root)) for path in others if not path.is_dir())
    return [*map(str, jobs), *(f"{root}/{n}" for n in names if not _ON_A_HOST.fullmatch(n))]


def in_error_log(root):
    """A full disk is the only error that the faults should raise. It can cut its entry short."""
    return [
        f"error of {entry}"
        for entry in error_log.recent(Root(root), within_s=86400)
        if not all(map(_is_full_disk, _RAISED.findall(entry)))
    ]


def _is_full_disk(line):
    return line.startswith(_DISK_FULL) or _DISK_FULL.startswith(line)


def on_laptop(home):
    return [str(path) for path in home.rglob("*") if _UNFINISHED.fullmatch(str(path))]


def on_kubernetes(namespace):
    with suppress(AssertionError):
        eventually(lambda: not namespace.objects(), 30)  # a pod goes a moment after its Job
    return namespace.objects()
