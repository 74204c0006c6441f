"""The table of a sweep's trials."""

from collections.abc import Sequence
from pathlib import Path

from gpuferry.cli.output import print_table, voice
from gpuferry.core.model.report import TrialReport
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs import views
from gpuferry.jobs.ending import run_time
from gpuferry.jobs.outputs import trials
from gpuferry.jobs.outputs.trials import Metric
from gpuferry.plan.textfiles import shown


def print_trials(rows: Sequence[TrialReport], metric: Metric | None) -> None:
    figures = [metric.name] if metric else []
    table = [["JOB", "STATE", "TIME", *rows[0].parameters, *figures]]
    for row in rows:
        values = [trials.figure(row.metrics, name) for name in figures]
        state = views.state(row)
        table.append([row.id, state, run_time(row), *row.parameters.values(), *values])
    print_table(table)
    if not metric or not any(row.ended and row.started for row in rows):
        return
    if metric.name in (found := sorted({name for row in rows for name in row.metrics})):
        best, other = ("lowest", "max") if metric.less_is_better else ("highest", "min")
        voice.say(f"the {best} {metric.name} is first; --metric {metric.name}:{other} turns that")
    else:
        voice.warn(
            f"no trial has written {metric.name} to a metrics.json or a Keras CSV log"
            + (f"; they have {', '.join(found[:20])}" if found else "")
        )


def keep_beside_outputs(rows: Sequence[TrialReport], metric: Metric | None, folder: Path) -> None:
    """Without the table, nothing says which folder had which values. One with figures is kept."""
    table = folder / "trials.csv"
    if metric or not table.exists() or _has_no_figures(table, rows):
        export(rows, metric, table)


def _has_no_figures(table: Path, rows: Sequence[TrialReport]) -> bool:
    return table.read_bytes().splitlines()[:1] == trials.as_csv(rows, None).splitlines()[:1]


def export(rows: Sequence[TrialReport], metric: Metric | None, path: Path) -> None:
    if path.exists() and path.suffix != ".csv" and not path.is_char_device():
        raise UsageError(f"--csv would overwrite {shown(path)}", "a name that ends in .csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(trials.as_csv(rows, metric))
