"""The record of an ended job on the user's machine: its logs, and all that `show` says of it.

It lies in `ferry-runs/JOB/.ferry`. The client's state notes where, once the record is whole.
"""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import DISK_FULL, FerryError, NoSuchJob
from gpuferry.core.system.threads import Background
from gpuferry.jobs import diagnosis, index, pool_sweeps, views
from gpuferry.jobs.follow import Follower, Sink, report_note, write_all
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import destinations, trials
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.plan import homes, projects
from gpuferry.plan.textfiles import shown

STREAMS = ("stdout", "stderr")
_NOTES = "notes"  # what ferry said while the job ran


class Record(NamedTuple):
    folder: str
    report: JobReport  # the host's final report, with the cause of any failure
    trials: list[TrialReport]  # of a sweep, with their metrics
    metrics: Mapping[str, float | None] | None = None  # of a job that is not a sweep

    @property
    def has_logs(self) -> bool:
        """Whether the logs are still there. The user may have deleted the folder."""
        return Path(self.folder, "job.json").exists()

    @property
    def logs(self) -> dict[str, Path]:
        return {name: Path(self.folder, _file_name(name)) for name in (_NOTES, *STREAMS)}

    def replay(self, sinks: Mapping[str, Sink]) -> None:
        """Write each log to the sink of its name."""
        for name, sink in sinks.items():
            with suppress(FileNotFoundError):  # a task that never started has none
                for chunk in files.read_chunks(Path(self.folder, _file_name(name))):
                    write_all(sink, chunk)
            sink.flush()

    def replay_notes(self, reporter: Reporter) -> None:
        with suppress(FileNotFoundError):
            for note in Path(self.folder, _file_name(_NOTES)).read_bytes().splitlines():
                report_note(note, reporter)


def load(job_id: str) -> Record | None:
    if not (note := records.read(_note_path(job_id))):
        return None
    rows = list(map(TrialReport.from_json, note["trials"]))
    return Record(note["folder"], JobReport.from_json(note["report"]), rows, note.get("metrics"))


def as_recorded(job: KnownJob) -> KnownJob:
    """Return the job with the report in its record, if it has one."""
    return job._replace(report=saved.report) if (saved := load(job.id)) else job


def with_logs(job: KnownJob) -> Record | None:
    """Return the job's record if its logs are here. Raise if they are not on the host either."""
    found = load(job.id)
    if found and found.has_logs:
        return found
    if job.is_cleaned:
        where = f", and {found.folder} has been deleted" if found else ""
        raise FerryError(
            f"job {job.id} has been cleaned on {job.target.name}{where}, so its logs are gone",
            f"ferry show {job.id} for what is still known of it",
        )
    return None


def require_on_host(job: KnownJob) -> None:
    """Raise for a job that has been cleaned, of which only the record is left."""
    if job.is_cleaned:
        hint = f"ferry logs {job.id} for its logs, or ferry code {job.id} --to DIR for its code"
        fetched = destinations.own_folder(job)
        if set(files.names_in(fetched)) - {destinations.RECORD_FOLDER}:
            hint += f"; its outputs are in {shown(fetched)}"
        raise NoSuchJob(f"job {job.id} has been cleaned on {job.target.name}", hint)


def require_report(job: KnownJob) -> None:
    """Raise for a cleaned job of which no report is left, as of a trial that never started."""
    if not as_recorded(job).report:
        require_on_host(job)


def try_to_fetch(agent: AgentClient, job: KnownJob, reporter: Reporter) -> None:
    """Fetch the record, and only warn on failure, so that the calling command goes on."""
    try:
        fetch(agent, job)
    except FerryError as error:
        reporter.warn(error.message)


def fetch(agent: AgentClient, job: KnownJob) -> None:
    """Fetch the job's record, unless it is here already or the job has not ended."""
    is_here = (found := load(job.id)) and found.has_logs
    if job.is_active and not is_here:
        job = job._replace(report=next(iter(agent.status([job.id])), None))
    try:
        if not (is_here or job.is_active):
            _fetch(agent, job)
        _join_parts(job)
    except OSError as error:
        problem = "the disk here is full" if error.errno in DISK_FULL else str(error)
        raise FerryError(f"could not save the logs of job {job.id} here: {problem}") from error


def _fetch(agent: AgentClient, job: KnownJob) -> None:
    folder, rows = _make_folder(job), []
    metrics = None if job.is_sweep else Background(agent.metrics, job.id)
    report = _fetch_logs(agent, job, folder)
    if report.is_active:  # a scheduler has started it again
        return
    job = index.update(job, report)
    report = diagnosis.explained(agent, job)
    if job.is_sweep:
        rows = agent.trials(job.id, with_metrics=True)
        started = [job._replace(id=row.id, report=None) for row in rows if row.started]
        with ThreadPoolExecutor(trials.CALLS_AT_ONCE) as workers:
            list(workers.map(lambda trial: _fetch(agent, trial), started))
    _write_view(folder, job._replace(report=report), rows)
    files.private_folder(_note_path(job.id).parent)
    saved = Record(str(folder), report, rows, metrics.result() if metrics else None)
    records.write(_note_path(job.id), records.to_json(saved))


def _join_parts(job: KnownJob) -> None:
    """Write the `job.json` of a whole sweep on a pool, once each part that arrived has a record.

    A part that was on its way when the client was killed may still turn up, so this writes anew.
    """
    part_ids = job.last_report.parts if job.is_sweep else ()
    saved = list(filter(None, map(load, part_ids)))
    unrecorded = index.each(set(part_ids) - {each.report.id for each in saved})
    if not saved or any(part.report for part in unrecorded):
        return
    if (folder := Path(saved[0].folder).parent).exists():
        whole = pool_sweeps.whole([job._replace(id=r.report.id, report=r.report) for r in saved])
        _write_view(folder, whole, [row for each in saved for row in each.trials])


def _write_view(folder: Path, job: KnownJob, rows: list[TrialReport]) -> None:
    view = views.as_json(job)
    if job.is_sweep:
        ranked = trials.ranked(rows, trials.metric_of(job.report, None))
        view["results"] = list(map(views.trial_as_json, ranked))
    with tempfiles.replacing(folder / "job.json") as temporary:
        temporary.write_text(json.dumps(view, indent=2) + "\n")


def _fetch_logs(agent: AgentClient, job: KnownJob, folder: Path) -> JobReport:
    """Write each log to a file, and return the host's report as of the last byte."""
    tasks = [f"{task.role}-{task.index}." for task in (job.report and job.report.tasks) or ()]
    names = [_NOTES, *(f"{task}{stream}" for task in ("", *tasks) for stream in STREAMS)]
    temporaries = {name: tempfiles.name_for(folder / _file_name(name)) for name in names}
    with ExitStack() as stack:
        for temporary in temporaries.values():
            stack.callback(temporary.unlink, missing_ok=True)
        logs = {
            name: stack.enter_context(open(temporary, "wb"))
            for name, temporary in temporaries.items()
        }
        report = Follower(agent, job.id, logs, None).run(until_the_end=False)
        for name, log in logs.items():
            if log.tell():  # `clean` may be about to remove the only other copy
                os.fsync(log.fileno())
            if log.tell() or name != _NOTES:
                temporaries[name].replace(folder / _file_name(name))
    return report


def _file_name(stream: str) -> str:
    """Name a stream's file. A task's name comes from the host, and must not leave the folder."""
    return f"{stream.replace('/', '-')}.log"


def _make_folder(job: KnownJob) -> Path:
    """Make the record's folder beside the outputs, or in ferry's state if there is no project."""
    project = Path(job.project) if job.project else None
    if project and project.is_dir() and not projects.holds_home(project):
        destinations.make_runs_folder(runs := destinations.runs_folder(job))
    else:
        runs = homes.state_folder() / "runs"
    folder = runs.joinpath(*index.whole_id(job.id).split("."), destinations.RECORD_FOLDER)
    if job.is_sweep and job.last_report.parts:  # each host's part has a record of its own
        folder /= job.id
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def _note_path(job_id: str) -> Path:
    return homes.state_folder() / "records" / index.file_name(job_id)
