"""`ferry show`, which prints all that is known of one job."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, results
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.model.report import JobReport
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.jobs import diagnosis, failover, pool_sweeps, status, views
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.outputs.record import Record
from gpuferry.plan.textfiles import shown


@click.command()
@parameters.job_argument
@parameters.run_options("on", "metric", "csv", "quiet", "verbose")
@parameters.json_option
def show(job: str, as_json: bool, **given: Any) -> None:
    """Show a job's state, and why it waits or failed; for a sweep, its trials too."""
    parts = [_as_of_now(part) for part in parameters.find_parts([job], given["on"])]
    current = pool_sweeps.whole(parts)
    report = current.last_report
    metric = trials.metric_of(report, given["metric"])
    with ConnectionPool() as hosts:
        listed = status.trials_of(parts, metric, lambda part: hosts[part.target].agent, reporter)
    if listed and given["csv"]:
        results.write_csv(trials.as_csv(listed, metric), Path(given["csv"]))
    elif given["csv"] or (given["metric"] and not listed):
        raise UsageError(f"there are no trials of job {current.id} to list", "the id of a sweep")
    if as_json:
        ranking = {"results": list(map(views.trial_as_json, listed))} if listed else {}
        print_json({**views.as_json(current), **ranking})
        return
    _print(current, record.load(current.id))
    if report.usage:
        print()
        _print_usage(report)
    if report.tasks:
        print()
        print_table([("TASK", "HOST", "STATE", "GPUS"), *map(views.task_row, report.tasks)])
    if listed:
        print()
        results.print_trials(listed, metric)


def _as_of_now(job: KnownJob) -> KnownJob:
    """Return the job with its present report, which names the cause of a failure if it can."""
    if saved := record.load(job.id):
        return job._replace(report=saved.report)
    record.require_report(job)
    current = next(iter(status.refresh([failover.by_any_host(job)], reporter)), job)
    if diagnosis.is_unexplained(current.last_report):
        with suppress(FerryError), backends.connect(current.target) as backend:
            return current._replace(report=diagnosis.explained(backend.agent, current))
    return current


def _print_usage(report: JobReport) -> None:
    rows = [("", "PEAK", "MEAN", "OVER ITS RUN")]
    for figure in views.FIGURES:
        if used := (report.usage or {})[figure.key]:
            line = views.sparkline(used["course"], max(used["peak"], figure.least_top))
            rows.append((figure.title, figure.text(used["peak"]), figure.text(used["mean"]), line))
    print_table(rows)
    for remark in views.waste(report):
        print(remark)


def _print(job: KnownJob, saved: Record | None) -> None:
    report = job.last_report
    folder = f"{report.login or report.hosts[0]}:{report.folder}"
    commit = report.commit
    packages = count_of(len(report.packages), "package")
    rows = {
        "job": report.id,
        "name": report.name,
        "state": views.state(report),
        "trials": views.tally(report),
        "reason": report.reason or views.stall(report),
        "try": not (job.is_cleaned and job.is_sweep) and report.hint,
        "command": views.command(report),
        "target": report.target,
        "slurm job": report.slurm_job,
        "nodes": report.login and ", ".join(report.hosts),
        "commit": commit and (f"{commit}, with edits" if report.dirty else commit),
        "folder": "cleaned" if job.is_cleaned else folder,
        "record": saved and saved.has_logs and shown(Path(saved.folder)),
        "cut short": ", ".join(report.cut_short),
        "may have written": ", ".join(report.wrote_elsewhere),
        "gpus": ", ".join(f"{views.gpu(gpu)} ({gpu['name']})" for gpu in report.gpus),
        "python": report.python and f"{report.python}, with {packages} (--json lists them)",
        "interpreter": not job.is_cleaned and report.interpreter,
        "attempt": report.attempt > 1 and report.attempt,
        "replaced files": not job.is_cleaned
        and "; ".join(f"ferry pull {report.id} --attempt {n}" for n in report.kept_attempts),
        "after": ", ".join(report.after),
        "notification": report.notification,
        "submitted": views.local_time(report.submitted),
        "started": views.local_time(report.started),
        "ended": views.local_time(report.ended),
        "time": views.run_time(report),
    }
    print_table([(key, str(value)) for key, value in rows.items() if value and value != "-"])
