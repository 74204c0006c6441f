"""Concludes a job that has ended: fetches its outputs, and tells the user what happened."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.state import State, Status, ending_in_words
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.quantities import count_of, format_size
from gpuferry.jobs import diagnosis, failover, pool_sweeps, status
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import destinations, fetching, pull, record, trials
from gpuferry.jobs.outputs.destinations import Pulled
from gpuferry.jobs.outputs.pull import Selection
from gpuferry.jobs.reporter import ConsoleReporter, Reporter
from gpuferry.jobs.views import run_time
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options
from gpuferry.plan.textfiles import shown

_MOST_NAMED = 10
_LONG_RUN_S = 30


class Conclusion(NamedTuple):
    job: KnownJob
    exit_status: int  # of the ferry command, which may differ from the job's
    ranking: Sequence[TrialReport] = ()  # of a sweep


def conclude(
    agent: AgentClient, job: KnownJob, options: Options, reporter: ConsoleReporter
) -> Conclusion:
    """Report the job's outcome, and fetch its outputs and record."""
    tell_outcome(agent, job, reporter)
    exit_status = collect(agent, job, options, reporter)
    return Conclusion(job, exit_status, rank([job], lambda _: agent, options, reporter))


def conclude_cleaned(job: KnownJob, options: Options, reporter: ConsoleReporter) -> Conclusion:
    """Report a cleaned job's outcome, from the records that were saved on this machine."""
    record.require_report(job)
    parts = list(map(as_gone, pool_sweeps.parts_of(job)))
    report = (whole := pool_sweeps.whole(parts)).last_report
    reporter.say(f"job {job.id} {_outcome(report)}, and has been cleaned")
    rows = [row for part in parts if (saved := record.load(part.id)) for row in saved.trials]
    ranking = trials.ranked(rows, trials.metric_of(report, options.metric))
    return Conclusion(whole, report.exit_status, ranking)


def tell_outcome(agent: AgentClient, job: KnownJob, reporter: ConsoleReporter) -> None:
    report = job.last_report
    if report.stale:
        raise FerryError(
            f"job {job.id} was last {report.state} on {job.target.name}, now gone silent",
            f"ferry pull {job.id}, or if that host is gone for good, ferry resume {job.id}",
        )
    if report.started:
        reporter.say(f"job {job.id} {_outcome(report)} after {run_time(report)}")
    elif not report.reason:  # as for a distributed job whose coordinator was waiting for nodes
        reporter.say(f"job {job.id} {_outcome(report)} before it started")
    warn_of_gap(report, reporter)
    show_host_errors(agent, job.submitted, reporter)
    with suppress(NoSuchJob):
        explained = diagnosis.explained(agent, job)
        if explained.reason:
            reporter.error(explained.reason, explained.hint)


def collect(agent: AgentClient, job: KnownJob, options: Options, reporter: ConsoleReporter) -> int:
    """Fetch an ended job's outputs and record, and return the exit status."""
    report = job.last_report
    exit_status = report.exit_status
    if job.is_distributed and not report.started:
        failover.kill_nodes(job)
    warn_of_cut_files(report.cut_short, reporter)
    if report.cut_short and report.exit_code == 128 + signal.SIGKILL:
        reporter.say("a longer --grace gives a job more time to save")
    try:
        if report.started and not options.no_pull:
            fetch_outputs(agent, job, options, reporter)
    except NoSuchJob:  # `clean` removes a job with unfetched outputs only under --force
        reporter.warn(f"job {job.id} was cleaned as it ended")
        return exit_status
    except FerryError as error:
        reporter.error(error.message, error.hint)
        exit_status = exit_status or error.exit_status
        if isinstance(error, LinkLost):
            return exit_status
    record.try_to_fetch(agent, job, reporter)
    return exit_status


def rank(
    parts: Sequence[KnownJob],
    agent_of: Callable[[KnownJob], AgentClient],
    options: Options,
    reporter: Reporter,
) -> list[TrialReport]:
    """Return a sweep's trials in order, and keep their table beside the fetched outputs."""
    sweep = pool_sweeps.whole(parts)
    if not (sweep.is_sweep and sweep.last_report.started):
        return []
    metric = trials.metric_of(sweep.report, options.metric)
    ranking = status.trials_of(parts, metric, agent_of, reporter)
    if not options.no_pull:
        folder = Path(options.to) if options.to else destinations.own_folder(sweep)
        trials.keep_beside_outputs(sweep, ranking, metric, folder, reporter)
    return ranking


def show_host_errors(agent: AgentClient, since: float, reporter: ConsoleReporter) -> None:
    """With -v, print the errors that ferry's own processes on the host have logged."""
    if reporter.verbose:
        with suppress(FerryError):
            for error in agent.recent_errors(time.time() - since):
                reporter.detail(f"an error in {error}")


def warn_of_gap(report: JobReport, reporter: Reporter) -> None:
    if report.log_gap:
        reporter.warn(f"a disk was full, so lines of job {report.id} may be missing from its log")
    elif report.state == State.LOST and report.started:
        reporter.warn(f"the last lines of job {report.id} may be missing from its log")


def warn_of_cut_files(paths: Iterable[str], reporter: ConsoleReporter) -> None:
    words = "the job was killed with {} open for writing, so that file may be incomplete"
    _warn_of(reporter, [words.format(path) for path in paths])


def fetch_outputs(
    agent: AgentClient, job: KnownJob, options: Options, reporter: ConsoleReporter
) -> None:
    limit_bytes = None if options.outputs else pull.AUTOMATIC_LIMIT_BYTES
    pulled = fetching.fetch(
        agent, job, reporter, Selection(options.to, options.outputs, limit_bytes)
    )
    describe_pull(pulled, job, reporter)
    if options.outputs and not (pulled.files or pulled.set_aside):
        reporter.warn(
            f"no output matches {' '.join(options.outputs)}; ferry pull {job.id} fetches all"
        )
    elif job.report and (remark := remark_on_outputs(job.report, has_any=not pulled.is_empty)):
        (reporter.warn if pulled.is_empty and _has_run_long(job.report) else reporter.say)(remark)


def remark_on_outputs(report: JobReport, *, has_any: bool) -> str | None:
    """Return what to say if the job's results seem not to be among its outputs."""
    remarks, elsewhere = [], report.wrote_elsewhere
    if not has_any and (elsewhere or _has_run_long(report)):
        remarks.append(f"job {report.id} left no files in its copy of the project")
    if elsewhere:
        remarks.append(
            f"the job seems to have written {', '.join(elsewhere[:_MOST_NAMED])} on "
            f"{next(iter(report.hosts), 'its host')}, "
            "and only what it writes by a relative path is fetched"
        )
    return "; ".join(remarks) or None


def _has_run_long(report: JobReport) -> bool:
    """Say whether the job is likely to have trained. A shell or a notebook does not count."""
    run_s = (report.ended or 0) - (report.started or math.inf)
    return bool(run_s >= _LONG_RUN_S and report.command[0] != "ferry")


def as_gone(job: KnownJob) -> KnownJob:
    """Return the job marked as gone from its host: it was cleaned or purged, or never arrived."""
    return record.as_recorded(job)._replace(is_cleaned=True).lost_if_active()


def describe_pull(pulled: Pulled, job: KnownJob, reporter: ConsoleReporter) -> None:
    if pulled.files:
        size = format_size(sum(pulled.files.values()))
        reporter.say(f"{count_of(len(pulled.files), 'file')} ({size}) in {shown(pulled.folder)}")
    if any(tree.PARENT in path.split("/") for path in pulled.files):
        reporter.say(
            f"what the job wrote beside the project is under {tree.PARENT}, which stands for .."
        )
    warn_of_cut_files(pulled.cut_short, reporter)
    largest = sorted(pulled.too_large.items(), key=lambda item: -item[1])
    for warnings in (
        [f"kept your {path}; the job's is {shown(p)}" for path, p in pulled.set_aside.items()],
        [f"replaced {path}; the old one is {shown(p)}" for path, p in pulled.replaced.items()],
        [f"did not fetch {path}: {reason}" for path, reason in pulled.skipped.items()],
        [f"the job is still writing {path}" for path in pulled.unsettled],
        [f"left on the host: {path} ({format_size(size)})" for path, size in largest],
    ):
        _warn_of(reporter, warnings)
    if pulled.too_large:
        limit = format_size(pull.AUTOMATIC_LIMIT_BYTES)
        reporter.warn(f"only {limit} is fetched unasked; ferry pull {job.id} fetches the rest")


def _outcome(report: JobReport) -> str:
    return ending_in_words(Status(report.state, report.exit_code, reason=report.reason))


def _warn_of(reporter: ConsoleReporter, lines: Sequence[str]) -> None:
    for line in lines[:_MOST_NAMED]:
        reporter.warn(line)
    if len(lines) > _MOST_NAMED:
        reporter.warn(f"and {len(lines) - _MOST_NAMED:,} more like that")
