"""Concludes a job for `run`, `attach` and `wait`, and prints and exports a sweep's ranking."""

from collections.abc import Sequence
from pathlib import Path

from gpuferry.cli.output import print_table, reporter
from gpuferry.core.model.metric import Metric
from gpuferry.core.model.report import TrialReport
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs import ending, views
from gpuferry.jobs.index import KnownJob, whole_id
from gpuferry.jobs.outputs import destinations, trials
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options
from gpuferry.plan.textfiles import shown


def conclude(agent: AgentClient, job: KnownJob, options: Options, *, shows_table: bool) -> int:
    status = ending.conclude(agent, job, options, reporter)
    if job.is_sweep and job.last_report.started:
        metric = trials.metric_of(job.report, options.metric)
        rank(job, trials.fetch(agent, job.id, metric), options, shows_table=shows_table)
    return status


def rank(job: KnownJob, rows: list[TrialReport], options: Options, *, shows_table: bool) -> None:
    metric = trials.metric_of(job.report, options.metric)
    rows = trials.ranked(rows, metric)
    if shows_table:
        print_trials(rows, metric)
    if options.csv:
        export(rows, metric, Path(options.csv))
    folder = Path(options.to) if options.to else destinations.own_folder(job)
    if not options.no_pull and folder.exists():
        keep_beside_outputs(rows, metric, folder)


def print_trials(rows: Sequence[TrialReport], metric: Metric | None) -> None:
    figures = [metric.name] if metric else []
    table = [["JOB", "STATE", "TIME", *rows[0].parameters, *figures]]
    for row in rows:
        values = [trials.figure(row.metrics, name) for name in figures]
        state = views.state(row)
        table.append(
            [whole_id(row.id), state, views.run_time(row), *row.parameters.values(), *values]
        )
    print_table(table)
    if not metric or not any(row.ended and row.started for row in rows):
        return
    if metric.name_in(found := sorted({name for row in rows for name in row.metrics})):
        best, other = ("lowest", "max") if metric.less_is_better else ("highest", "min")
        reporter.say(
            f"the {best} {metric.name} is first; --metric {metric.name}:{other} reverses the order"
        )
    else:
        warn_of_absent(metric, found, "trial")


def warn_of_absent(metric: Metric, found: Sequence[str], what: str = "job") -> None:
    reporter.warn(
        f"no {what} has written {metric.name} to a log that ferry reads"
        + (f"; they have {', '.join(found[:20])}" if found else "")
    )


def keep_beside_outputs(rows: Sequence[TrialReport], metric: Metric | None, folder: Path) -> None:
    """Write `trials.csv`, which says what values each folder had. One with metrics is kept."""
    table = folder / "trials.csv"
    if metric or not table.exists() or _has_no_figures(table, rows):
        export(rows, metric, table)


def _has_no_figures(table: Path, rows: Sequence[TrialReport]) -> bool:
    return table.read_bytes().splitlines()[:1] == trials.as_csv(rows, None).splitlines()[:1]


def export(rows: Sequence[TrialReport], metric: Metric | None, path: Path) -> None:
    write_csv(trials.as_csv(rows, metric), path)


def write_csv(content: bytes, path: Path) -> None:
    if path.exists() and path.suffix != ".csv" and not path.is_char_device():
        raise UsageError(f"--csv would overwrite {shown(path)}", "a name that ends in .csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
