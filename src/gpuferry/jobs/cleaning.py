"""The client's part of `clean`: a job is removed only once its record and outputs are safe here."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import HOST
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.jobs import index, status
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import output_dir, record, trials
from gpuferry.jobs.outputs.destinations import RECORD_FOLDER, REPLACED, runs_folder
from gpuferry.jobs.outputs.output_dir import FetchedFile
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import resolving
from gpuferry.plan import homes
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.listing import RUNS_FOLDER


class Choices(NamedTuple):
    only: Sequence[str]
    older_than_s: float
    force: bool
    dry_run: bool


class _Seen(NamedTuple):
    """The hosts that have answered, and the nodes of distributed jobs whose folders they have."""

    hosts: Collection[str]
    nodes: Collection[str]


def clean(target: Target, choices: Choices, reporter: Reporter) -> Json:
    """Clean each host of the target, and return what was removed and what was kept."""
    with ConnectionPool() as connection_pool:
        hosts = {host: connection_pool[host] for host in UserConfig().members(target)}
        # A distributed job has parts on several hosts, and is removed only if all of them can be.
        previews = _ask_each(
            hosts, reporter, {**choices._asdict(), "dry_run": True, "only_jobs": True}
        )
        kept = {job["id"]: job["reason"] for each in previews.values() for job in each["kept"]}
        approved = []
        seen = _Seen(
            {host.address for host in previews},
            {node for preview in previews.values() for node in preview["nodes"]},
        )
        for host, preview in previews.items():
            candidates = [job_id for job_id in preview["removed"] if job_id not in kept]
            kept.update(_secure(candidates, hosts[host], host, target, choices, seen))
            approved += candidates
        arguments = {**choices._asdict(), "approved": [job for job in approved if job not in kept]}
        answers = _ask_each({host: hosts[host] for host in previews}, reporter, arguments)
        for host in () if choices.dry_run or choices.only or choices.older_than_s else answers:
            resolving.forget(hosts[host])  # a full clean also drops the host's resolutions
    accounts: list[Json] = []
    for answer in answers.values():
        kept.update({job["id"]: job["reason"] for job in answer["kept"]})
        if answer not in accounts:  # hosts can share a home
            accounts.append(answer)
    removed = list(dict.fromkeys(job_id for each in accounts for job_id in each["removed"]))
    if not choices.dry_run:
        _tidy_here(removed)
    return {
        "removed": removed,
        "kept": [{"id": id, "reason": why} for id, why in kept.items() if id not in removed],
        "freed": [row for each in accounts for row in each["freed"]],
        "freed_bytes": sum(each["freed_bytes"] for each in accounts),
    }


def _ask_each(
    hosts: dict[Target, Backend], reporter: Reporter, arguments: Json
) -> dict[Target, Json]:
    answers = {}
    for host, backend in hosts.items():
        backend.link.on_trouble = reporter.say
        try:
            answers[host] = backend.clean(**arguments)
        except LinkLost as error:
            if len(hosts) == 1:
                raise
            reporter.warn(f"skipping {host.name}: {error.message}")
    return answers


def _secure(
    job_ids: Sequence[str],
    backend: Backend,
    host: Target,
    target: Target,
    choices: Choices,
    seen: _Seen,
) -> dict[str, str]:
    """Fetch the jobs' records and check their outputs here. Return why any of them has to stay."""
    pull_records: dict[str, list[Path]] = {}
    for name in files.names_in(index.pull_records()):  # each trial of a sweep has its own record
        pull_records.setdefault(name.partition(".")[0], []).append(index.pull_records() / name)

    def objection_to(job_id: str) -> str | None:
        paths = (
            path for each in pull_records.get(job_id, ()) for path in _damaged_outputs(each, job_id)
        )
        if not choices.force and (path := next(paths, None)):
            return f"your copy of {path} has changed or gone; ferry pull {job_id} fetches it again"
        try:
            if not (job := _ended_job(job_id, backend, host, target)):
                return None
            if backend.scheduler == HOST and not choices.force:
                _require_all_nodes(job, seen)
            if not choices.dry_run:
                with suppress(NoSuchJob):  # this host may have only a node of the job
                    record.fetch(backend.agent, job)
        except FerryError as error:
            return None if choices.force else error.message
        return None

    with ThreadPoolExecutor(trials.CALLS_AT_ONCE) as workers:
        objections = dict(zip(job_ids, workers.map(objection_to, job_ids), strict=True))
    return {job_id: why for job_id, why in objections.items() if why}


def _ended_job(job_id: str, backend: Backend, host: Target, target: Target) -> KnownJob | None:
    job = index.load(job_id)
    if job is None or job.is_active:
        for report in backend.status([job_id]):
            job = status.adopt(report, host, target if target.is_pool else None)
    return job


def _require_all_nodes(job: KnownJob, seen: _Seen) -> None:
    """Refuse to remove a part of a distributed job, since `pull` could not find the rest."""
    nodes = (job.report and job.report.nodes) or {}
    unseen = {host for node, host in nodes.items() if node not in seen.nodes}
    if others := sorted(unseen.difference(seen.hosts)):
        raise FerryError(
            f"a part of it is on {', '.join(others)}; use ferry clean --on "
            f"{','.join(dict.fromkeys(nodes.values()))} when they all answer, or --force"
        )


def _damaged_outputs(pull_record: Path, job_id: str) -> list[str]:
    """Return the outputs that were fetched to this machine, and of which no whole copy is left."""
    copies: dict[tuple[str, int, int], list[tuple[Path, FetchedFile]]] = {}
    for folder, path, landed in output_dir.fetched_files(pull_record):
        if landed.digest or landed.mtime_ns:  # a link has neither
            copies.setdefault((path, landed.size, landed.mtime_ns), []).append((folder, landed))
    job = index.load(job_id)
    replaced = list(runs_folder(job).glob(f"*{REPLACED}*")) if job and copies else []

    def has_whole_copy(path: str, known: list[tuple[Path, FetchedFile]]) -> bool:
        places = [*known, *((folder, known[0][1]) for folder in replaced)]
        return any(landed.is_whole_at(folder / path, verifies=True) for folder, landed in places)

    return [path for (path, *_), known in copies.items() if not has_whole_copy(path, known)]


def _tidy_here(job_ids: Sequence[str]) -> None:
    """Mark the jobs as cleaned in the index, and remove what killed commands have left here."""
    # Tidy every project, since an earlier `clean` may have been killed before this step.
    listed = index.each(stub.id for stub in index.stubs(warn=lambda _: None))
    for project in {job.project for job in listed if job.project}:
        with suppress(OSError):
            _tidy_runs(Path(project, RUNS_FOLDER), set(job_ids))
    index.retire(job_ids)
    for folder in (homes.state_folder(), homes.cache_folder()):
        for temporary in tempfiles.abandoned_in(folder, depth=3):
            files.remove(temporary)


def _tidy_runs(runs: Path, job_ids: set[str]) -> None:
    patterns = (f"*/{RECORD_FOLDER}", f"*/*/{RECORD_FOLDER}", f"*/{RECORD_FOLDER}/*")
    for folder in (runs, *(found for pattern in patterns for found in runs.glob(pattern))):
        for temporary in tempfiles.abandoned_in(folder):
            files.remove(temporary)
    unfinished = runs / ".partial"
    for name in files.names_in(unfinished):
        if name.partition(".")[0] in job_ids:
            files.remove(unfinished / name)
    unfinished.rmdir()
