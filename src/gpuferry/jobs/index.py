"""The client's list of jobs. The hosts hold the truth, and `ls --on` rebuilds this from them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuferry.agent import files, records
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.agent.jobs import ACTIVE_STATES
from gpuferry.agent.records import Json
from gpuferry.plan import homes
from gpuferry.plan.config import Target
from gpuferry.plan.pods import PodSettings


class KnownJob(NamedTuple):
    id: str
    submitted: float
    target: Target
    report: Json | None = None  # the host's last word; None until it has confirmed the job
    # Only for a job sent from here. What names local files is never taken from a host.
    project: str | None = None
    folder: str = ""
    options: Json | None = None
    pool: Target | None = None  # among whose hosts a distributed job has its other nodes

    @property
    def is_active(self) -> bool:
        return self.report is None or self.report["state"] in ACTIVE_STATES

    @property
    def is_sweep(self) -> bool:
        return bool(self.report and self.report.get("trials"))

    @property
    def is_distributed(self) -> bool:
        return bool(self.report and self.report.get("nodes"))


def save(job: KnownJob) -> KnownJob:
    path = _path(job.id)
    files.private_folder(path.parent)
    records.write(path, records.to_json(job))
    return job


def update(job: KnownJob, report: Json) -> KnownJob:
    """Keep the host's latest report. Failing to, on a full disk, is no reason to stop."""
    updated = job._replace(report=report)
    if "." in job.id:  # a trial is found through its sweep
        return updated
    try:
        stored = load(job.id) or job  # which keeps its target, if it was reached by another
        if stored.report != report:
            save(stored._replace(report=report))
    except OSError:
        pass
    return updated


def forget(job_id: str) -> None:
    _path(job_id).unlink(missing_ok=True)
    own = pull_record(job_id)
    for record in (own, *own.parent.glob(f"{job_id}.*.json")):
        files.remove(record)


def load(job_id: str) -> KnownJob | None:
    record = records.read(_path(job_id))
    if record is None:
        return None
    pool = _target(record["pool"]) if record.get("pool") else None
    return records.from_json(KnownJob, record)._replace(target=_target(record["target"]), pool=pool)


def _target(record: Json) -> Target:
    target = records.from_json(Target, record)
    if target.allowed_gpu_ids is not None:
        target = target._replace(allowed_gpu_ids=tuple(target.allowed_gpu_ids))
    pods = records.from_json(PodSettings, record.get("pods", {}))
    return target._replace(pods=pods._replace(tolerations=tuple(pods.tolerations)))


def every() -> list[KnownJob]:
    """The newest first."""
    names = files.names_in(folder())
    jobs = filter(
        None, (load(name.removesuffix(".json")) for name in names if name.endswith(".json"))
    )
    return sorted(jobs, key=lambda job: job.submitted, reverse=True)


def find(reference: str, among: Sequence[KnownJob] | None = None) -> KnownJob:
    """By id, `latest`, name (the newest that has it), or the beginning of an id.

    With `.N` after any of those, a sweep's trial, of which only the host knows more.
    """
    if among is None and _is_id(reference) and (job := load(reference)):
        return job
    jobs = every() if among is None else among
    of_sweep, _, number = reference.rpartition(".")
    is_name = any(job.report and job.report["name"] == reference for job in jobs)
    if of_sweep and re.fullmatch(r"[0-9]{1,9}", number) and not is_name:
        return _trial(find(of_sweep, jobs), int(number))
    for job in jobs:
        if job.report and reference in (job.id, "latest", job.report["name"]):
            return job
    matches = [job for job in jobs if reference and job.id.startswith(reference)]
    if len(matches) > 1:
        ids = ", ".join(job.id for job in matches[:8])
        raise UsageError(f"{reference} could be any of {ids}", "more of the id")
    if not matches:
        raise UsageError(
            "there are no jobs yet" if reference == "latest" else f"there is no job {reference}",
            "ferry ls, or ferry ls --on TARGET for jobs sent from another computer",
        )
    return matches[0]


def _trial(sweep: KnownJob, number: int) -> KnownJob:
    trials = sum(((sweep.report or {}).get("trials") or {}).values())
    if not 0 < number <= trials:
        has = f"trials 1 to {trials}" if trials else "no trials"
        raise UsageError(f"job {sweep.id} has {has}", f"ferry show {sweep.id}")
    return sweep._replace(id=f"{sweep.id}.{number}", report=None)


def folder() -> Path:
    return homes.state_folder() / "jobs"


def pull_record(job_id: str) -> Path:
    return homes.state_folder() / "pulled" / _path(job_id).name


def _path(job_id: str) -> Path:
    if not _is_id(job_id):
        raise FerryError(f"refused the malformed job id {job_id!r}")
    return folder() / f"{job_id}.json"


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9]{1,64}(\.[0-9]+)?", text))
