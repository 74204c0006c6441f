"""Prints a sweep's ranking, and exports tables as CSV."""

from collections.abc import Sequence
from pathlib import Path

from gpuferry.cli.output import print_table, reporter
from gpuferry.core.model.metric import Metric
from gpuferry.core.model.report import TrialReport
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs import views
from gpuferry.jobs.ending import Conclusion
from gpuferry.jobs.index import whole_id
from gpuferry.jobs.outputs import trials
from gpuferry.plan.options import Options
from gpuferry.plan.textfiles import shown


def present(conclusion: Conclusion, options: Options, *, shows_table: bool = True) -> int:
    """Print and export the ranking if the job is a sweep, and return ferry's exit status."""
    metric = trials.metric_of(conclusion.job.report, options.metric)
    if conclusion.ranking and shows_table:
        print_trials(conclusion.ranking, metric)
    if conclusion.ranking and options.csv:
        write_csv(trials.as_csv(conclusion.ranking, metric), Path(options.csv))
    return conclusion.exit_status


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


def write_csv(content: bytes, path: Path) -> None:
    if path.exists() and path.suffix != ".csv" and not path.is_char_device():
        raise UsageError(f"--csv would overwrite {shown(path)}", "a name that ends in .csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
