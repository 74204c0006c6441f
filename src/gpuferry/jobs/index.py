"""The client's list of jobs. The hosts are authoritative, and `ls --on` rebuilds it from them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError, NewerFormat, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json
from gpuferry.plan import homes, projects
from gpuferry.plan.config import PodSettings, Target, with_namespace

_MOST_NAMED = 8
_COMMAND_WIDTH = 50


class KnownJob(NamedTuple):
    """A job in the index: where it is, how it was sent, and its host's latest report."""

    id: str
    submitted: float
    target: Target
    report: JobReport | None = None  # the latest from its host; None until it has confirmed the job
    # The next three are set only for a job sent from here: no local path is taken from a host.
    project: str | None = None
    folder: str = ""
    options: Json | None = None
    pool: Target | None = None  # the pool with a distributed job's nodes or a sweep's parts
    successor: str | None = None  # during a move, the job's new id on the other host
    is_cleaned: bool = False  # its host no longer has it
    code: str | None = None  # the hash of the tree that was sent, which `code_store` keeps
    data: Mapping[str, str] | None = None  # the hash of each `--data` path's tree

    @property
    def last_report(self) -> JobReport:
        """Return the latest report. Raise if the host has not confirmed the job."""
        if self.report is None:
            raise FerryError(f"job {self.id} has not reached {self.target.name}")
        return self.report

    @property
    def is_active(self) -> bool:
        return self.report is None or self.report.is_active

    @property
    def is_sweep(self) -> bool:
        return bool(self.report and self.report.trials)

    @property
    def is_distributed(self) -> bool:
        return bool(self.report and self.report.nodes)

    def lost_if_active(self) -> "KnownJob":
        """Return the job as it stands if its host does not have it: lost, unless it had ended."""
        if not (self.report and self.report.is_active):
            return self
        reason = f"its folder is gone from {self.target.address}"
        return self._replace(report=self.report._replace(state=State.LOST, reason=reason))


class Stub(NamedTuple):
    """Enough of a job to sort and filter by. 10,000 whole jobs would take hundreds of megabytes."""

    submitted: float
    id: str
    is_active: bool


def save(job: KnownJob) -> KnownJob:
    path = _path(job.id, job.is_cleaned)
    files.private_folder(path.parent)
    records.write(path, records.to_json(job))
    return job


def update(job: KnownJob, report: JobReport) -> KnownJob:
    """Keep the host's latest report, unless the job has been taken off the list meanwhile."""
    with suppress(OSError):  # a full disk is no reason to stop
        # Save `stored`, not `job`, whose target may be a host that it has failed over to.
        if (stored := load(job.id)) and stored.report != report:
            save(stored._replace(report=report))
    return job._replace(report=report)


def add(job: KnownJob, report: JobReport) -> KnownJob:
    """Keep the host's latest report, and put the job on the list if it is new here."""
    if known := load(job.id):
        return update(known, report)
    job = job._replace(report=report)
    with suppress(OSError):
        if "." not in job.id:  # a trial is found through its sweep
            save(job)
    return job


def forget(*job_ids: str) -> None:
    """Take jobs off the list, with what is known of the files fetched from them."""
    for job_id in job_ids:
        _path(job_id).unlink(missing_ok=True)
    pulled, gone = pull_records(), set(job_ids)
    for name in files.names_in(pulled):
        if name.partition(".")[0] in gone:  # a sweep's trials have a record each
            files.remove(pulled / name)


def record_move(job_id: str, successor_id: str) -> None:
    """Take a job that has moved to another host off the list. Its id then finds its successor."""
    with suppress(OSError):
        files.private_folder(_move_note(job_id).parent)
        records.write(_move_note(job_id), {"successor": successor_id})
    forget(job_id)


def retire(job_ids: Sequence[str]) -> None:
    """Take cleaned jobs off the list, but keep them for `find`."""
    for job in each(job_ids):
        if job.report:
            save(job._replace(is_cleaned=True))
    forget(*job_ids)


def load(job_id: str, *, cleaned: bool = False) -> KnownJob | None:
    record = records.read(_path(job_id, cleaned))
    if record is None:
        return None
    pool = _target(record["pool"]) if record.get("pool") else None
    report = JobReport.from_json(record["report"]) if record.get("report") else None
    job = records.from_json(KnownJob, record)
    report = report and report._replace(project=report.project or job.project)
    return job._replace(target=_target(record["target"]), report=report, pool=pool)


def _target(record: Json) -> Target:
    target = records.from_json(Target, record)
    # Earlier releases stored Kubernetes addresses without their namespace.
    target = target._replace(address=with_namespace(target.address))
    if target.allowed_gpu_ids is not None:
        target = target._replace(allowed_gpu_ids=tuple(target.allowed_gpu_ids))
    target = target._replace(ignore_processes=tuple(target.ignore_processes))
    pods = records.from_json(PodSettings, record.get("pods", {}))
    resources = tuple((name, quantity) for name, quantity in pods.holder_resources)
    pods = pods._replace(tolerations=tuple(pods.tolerations), holder_resources=resources)
    return target._replace(pods=pods)


def every() -> list[KnownJob]:
    """Return all jobs, the newest first."""
    return sorted(each(_ids()), key=lambda job: job.submitted, reverse=True)


def each(job_ids: Iterable[str]) -> Iterator[KnownJob]:
    """Yield those of the jobs that are in the index, reading one at a time."""
    return filter(None, map(load, job_ids))


def each_cleaned() -> Iterator[KnownJob]:
    return filter(None, (load(job_id, cleaned=True) for job_id in _ids(cleaned=True)))


def stubs(warn: Callable[[str], None]) -> list[Stub]:
    """Return a stub for each job, the newest first, except those of a later release."""
    found: list[Stub] = []
    newer = 0
    for job_id in _ids():
        try:
            found += (Stub(job.submitted, job.id, job.is_active) for job in each([job_id]))
        except NewerFormat:
            newer += 1
    if newer:
        warn(f"a newer ferry recorded {count_of(newer, 'more job')}; upgrade gpuferry to see all")
    return sorted(found, reverse=True)


def find(
    reference: str,
    among: Sequence[KnownJob] | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> KnownJob:
    """Return the job that an id, the beginning of one, a name or `latest` stands for.

    A name and `latest` mean the newest such job of the current project, and `say` is told which.
    With `.N` after any of those, the result is a sweep's trial, of which only the host knows more.
    """
    may_be_known = among is None and _is_id(reference)
    if may_be_known and (known := load(reference) or load(reference, cleaned=True)):
        return known
    if may_be_known and (move := records.read(_move_note(reference))):
        say(f"job {reference} has moved to another host, as job {move['successor']}")
        return find(move["successor"], say=say)
    project = current_project()
    newest: dict[bool, KnownJob] = {}  # keyed by whether the job is the current project's
    matches: list[KnownJob] = []
    for job in _all() if among is None else among:
        if job.report and reference == job.id:
            return job
        if job.id != whole_id(job.id):  # a sweep's later parts match only by their exact id
            continue
        if job.report and reference in ("latest", job.report.name):
            is_ours = project is None or belongs_to(project, job)
            if is_ours not in newest or job.submitted > newest[is_ours].submitted:
                newest[is_ours] = job
        if reference and job.id.startswith(reference) and len(matches) < _MOST_NAMED:
            matches.append(job)
    if found := newest.get(True):
        say(f"{reference} is job {found.id} ({_command_of(found)})")
        return found
    of_sweep, _, number = reference.rpartition(".")
    if of_sweep and re.fullmatch(r"[0-9]{1,9}", number):
        return _trial(find(of_sweep, among, say), int(number))
    if other := newest.get(False):
        which = "no jobs" if reference == "latest" else f"no job {reference}"
        raise UsageError(
            f"the project {project} has {which}",
            f"{other.id}, if you mean that job of another project ({_command_of(other)})",
        )
    if len(matches) > 1:
        ids = ", ".join(job.id for job in matches)
        raise UsageError(f"{reference} could be any of {ids}", "more of the id")
    if not matches:
        raise UsageError(
            "there are no jobs" if reference == "latest" else f"there is no job {reference}",
            "ferry ls, or ferry ls --on TARGET for jobs sent from another computer",
        )
    return matches[0]


def _all() -> Iterator[KnownJob]:
    yield from each(_ids())
    yield from each_cleaned()


def current_project() -> Path | None:
    """Return the project that the user is in: one with a marker, or one that has sent a job."""
    here = projects.find_project(Path.cwd())
    if projects.has_marker(here):
        return here
    senders = {job.project for job in _all()}
    upward = (each for each in projects.folders_up_to_home(here) if not projects.holds_home(each))
    return next((each for each in upward if str(each) in senders), None)


def belongs_to(project: Path, job: KnownJob) -> bool:
    """Say whether the job is the project's. One from another computer matches by folder name."""
    if job.project:
        return job.project == str(project)
    return os.path.basename((job.report and job.report.project) or "") == project.name


def _command_of(job: KnownJob) -> str:
    command = " ".join(" ".join(job.last_report.command).split())
    return command if len(command) <= _COMMAND_WIDTH else f"{command[: _COMMAND_WIDTH - 3]}..."


def _trial(sweep: KnownJob, number: int) -> KnownJob:
    report = sweep.report
    others = (load(part) or load(part, cleaned=True) for part in (report.parts if report else ()))
    trials = 0
    for part in filter(None, others) if report and report.parts else [sweep]:
        count = sum(((part.report and part.report.trials) or {}).values())
        if number in ((part.report and part.report.own_numbers) or range(1, count + 1)):
            return part._replace(id=f"{part.id}.{number}", report=None)
        trials += count
    has = f"trials 1 to {trials}" if trials else "no trials"
    raise UsageError(f"job {sweep.id} has {has}", f"ferry show {sweep.id}")


def part_id(sweep_id: str, number: int) -> str:
    return f"{sweep_id}p{number}" if number else sweep_id


def whole_id(job_id: str) -> str:
    """Return the id that users see: for a part of a sweep on a pool, or its trial, the sweep's."""
    return re.sub(r"^(\w{8})p\d+", r"\1", job_id)


def folder(cleaned: bool = False) -> Path:
    return homes.state_folder() / ("cleaned" if cleaned else "jobs")


def pull_records() -> Path:
    return homes.state_folder() / "pulled"


def file_name(job_id: str) -> str:
    if not _is_id(job_id):
        raise FerryError(f"refused the malformed job id {job_id!r}")
    return f"{job_id}.json"


def _ids(cleaned: bool = False) -> list[str]:
    names = files.names_in(folder(cleaned))
    return [name.removesuffix(".json") for name in names if name.endswith(".json")]


def _path(job_id: str, cleaned: bool = False) -> Path:
    return folder(cleaned) / file_name(job_id)


def _move_note(job_id: str) -> Path:
    return homes.state_folder() / "moved" / file_name(job_id)


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9]{1,64}(\.[0-9]+)?", text))
