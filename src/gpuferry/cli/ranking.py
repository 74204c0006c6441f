"""The table of a sweep's trials."""

from collections.abc import Sequence
from pathlib import Path

from gpuferry.agent.records import Json
from gpuferry.cli import views
from gpuferry.cli.output import print_table, voice
from gpuferry.jobs import trials
from gpuferry.jobs.trials import Metric


def metric_of(report: Json, typed: str | None) -> Metric | None:
    text = typed or report.get("metric")
    return Metric.parse(text) if text else None


def print_trials(rows: Sequence[Json], metric: Metric | None) -> None:
    figures = [metric.name] if metric else []
    table = [["JOB", "STATE", "TIME", *rows[0]["parameters"], *figures]]
    for row in rows:
        values = [_figure(row["metrics"], name) for name in figures]
        state = views.state({**row, "stale": False})
        table.append([row["id"], state, views.run_time(row), *row["parameters"].values(), *values])
    print_table(table)
    if not metric or not any(row["ended"] and row["started"] for row in rows):
        return
    if metric.name in (found := sorted({name for row in rows for name in row["metrics"]})):
        best, other = ("lowest", "max") if metric.less_is_better else ("highest", "min")
        voice.say(f"the {best} {metric.name} is first; --metric {metric.name}:{other} turns that")
    else:
        voice.warn(
            f"no trial has written {metric.name} to a metrics.json or a Keras CSV log"
            + (f"; they have {', '.join(found[:20])}" if found else "")
        )


def export(rows: Sequence[Json], metric: Metric | None, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(trials.as_csv(rows, metric))


def _figure(metrics: Json, name: str) -> str:
    if name not in metrics:
        return "-"
    return "nan" if metrics[name] is None else f"{metrics[name]:.6g}"
