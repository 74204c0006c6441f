"""`ferry show`"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gpuferry import backends
from gpuferry.agent.errors import FerryError, LinkLost, NoSuchJob, UsageError
from gpuferry.agent.quantities import count_of
from gpuferry.agent.records import Json
from gpuferry.cli import parameters, ranking
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs import diagnosis, status, trials, usage, views
from gpuferry.jobs.ending import run_time
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.trials import Metric


@click.command()
@parameters.job_argument
@parameters.run_options("on", "metric", "csv", "quiet", "verbose")
@parameters.json_option
def show(job: str, as_json: bool, **given: Any) -> None:
    """Show a job's state, and why it waits or failed; for a sweep, its trials too."""
    found = parameters.find_job(job, given["on"])
    current = next(iter(status.refresh([found], voice)), found)
    if (report := current.report) is None:
        raise FerryError(f"job {found.id} has not reached {found.target.name}")
    if report["state"] == "failed" and (not report["reason"] or report.get("culprit")):
        with suppress(FerryError), backends.connect(current.target) as backend:
            if explained := diagnosis.diagnose(backend.storage, current):
                report = {**report, **explained._asdict()}
    metric = trials.metric_of(report, given["metric"])
    listed = _trials(current, metric) if current.is_sweep and not report["stale"] else []
    if listed and given["csv"]:
        ranking.export(listed, metric, Path(given["csv"]))
    elif given["csv"] or (given["metric"] and not listed):
        raise UsageError(f"there are no trials of job {found.id} to list", "the id of a sweep")
    if as_json:
        results = {"results": list(map(views.trial_as_json, listed))} if listed else {}
        print_json({**views.as_json(current._replace(report=report)), **results})
        return
    _print(report)
    if report.get("usage"):
        print()
        _print_usage(report)
    if report.get("tasks"):
        print()
        print_table([("TASK", "HOST", "STATE", "GPUS"), *map(views.task_row, report["tasks"])])
    if listed:
        print()
        ranking.print_trials(listed, metric)


def _trials(sweep: KnownJob, metric: Metric | None) -> list[Json]:
    try:
        with backends.connect(sweep.target) as backend:
            return trials.fetch(backend.storage, sweep.id, metric)
    except (LinkLost, NoSuchJob) as error:
        voice.warn(error.message)
        return []


def _print_usage(report: Json) -> None:
    rows = [("", "PEAK", "MEAN", "OVER ITS RUN")]
    for figure in usage.FIGURES:
        if used := report["usage"][figure.key]:
            line = usage.sparkline(used["course"], max(used["peak"], figure.least_top))
            rows.append((figure.title, figure.text(used["peak"]), figure.text(used["mean"]), line))
    print_table(rows)
    for remark in usage.waste(report):
        print(remark)


def _print(report: Json) -> None:
    packages = count_of(len(report["packages"]), "package")
    rows = {
        "job": report["id"],
        "name": report["name"],
        "state": views.state(report),
        "trials": views.tally(report),
        "reason": report["reason"],
        "try": report["hint"],
        "command": views.command(report),
        "target": report["target"],
        "slurm job": report.get("slurm_job"),
        "nodes": report.get("login") and ", ".join(report["hosts"]),
        "folder": f"{views.host_of_folder(report)}:{report['folder']}",
        "gpus": ", ".join(f"{views.gpu(gpu)} ({gpu['name']})" for gpu in report["gpus"]),
        "python": report["python"] and f"{report['python']}, with {packages} (--json lists them)",
        "attempt": report["attempt"] > 1 and report["attempt"],
        **{key: views.local_time(report[key]) for key in ("submitted", "started", "ended")},
        "time": run_time(report),
    }
    print_table([(key, str(value)) for key, value in rows.items() if value and value != "-"])
