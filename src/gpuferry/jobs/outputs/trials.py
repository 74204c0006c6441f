"""Lists and ranks a sweep's trials, and exports them as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuferry.core.model.metric import Metric
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.state import State
from gpuferry.jobs.index import KnownJob, whole_id
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.plan.textfiles import shown

CALLS_AT_ONCE = 8
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+)?")


def metric_of(report: JobReport | None, typed: str | None) -> Metric | None:
    text = typed or (report and report.metric)
    return Metric.parse(text) if text else None


def figure(metrics: Mapping[str, float | None], name: str) -> str:
    if (spelt := Metric(name, True).name_in(metrics)) is None:
        return "-"
    return "nan" if metrics[spelt] is None else f"{metrics[spelt]:.6g}"


def fetch(agent: AgentClient, sweep_id: str, metric: Metric | None = None) -> list[TrialReport]:
    return ranked(agent.trials(sweep_id, with_metrics=metric is not None), metric)


def ranked(trials: list[TrialReport], metric: Metric | None) -> list[TrialReport]:
    """Sort the trials by the metric: those that succeeded first, then others with a value."""
    if metric is None:
        return sorted(trials, key=lambda trial: int(trial.id.partition(".")[2]))

    def rank(trial: TrialReport) -> tuple[bool, bool, float]:
        value = metric.find(trial.metrics)
        return value is None, trial.state != State.SUCCEEDED, metric.cost(value)

    return sorted(trials, key=rank)


def keep_beside_outputs(
    sweep: KnownJob,
    trials: Sequence[TrialReport],
    metric: Metric | None,
    folder: Path,
    reporter: Reporter,
) -> None:
    """Write `trials.csv`, which lists each trial's parameters, unless the one there may say more.

    It may if a host did not list its trials now, or if it has other columns and no metric is named.
    """
    if not (trials and folder.exists()):
        return
    table, content = folder / "trials.csv", as_csv(trials, metric)
    has_all_rows = len(trials) >= sum((sweep.last_report.trials or {}).values())
    try:
        if not table.exists() or (
            has_all_rows and (metric or _headings(table.read_bytes()) == _headings(content))
        ):
            table.write_bytes(content)
    except OSError as error:
        reporter.warn(f"could not write {shown(table)}: {error.strerror}")


def _headings(content: bytes) -> list[bytes]:
    return content.splitlines()[:1]


def as_csv(trials: Sequence[TrialReport], metric: Metric | None) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    names, figures = list(trials[0].parameters), [metric.name] if metric else []
    taken = {"job", "state", *figures}
    headings = [f"{{{name}}}" if name in taken else name for name in names]
    writer.writerow(map(_as_text, ["job", "state", *headings, *figures]))
    for trial in trials:
        values = [as_cell(trial.parameters[name]) for name in names]
        found = [metric.find(trial.metrics)] if metric else []
        writer.writerow([whole_id(trial.id), trial.label, *values, *found])
    return for_spreadsheets(text.getvalue())


def for_spreadsheets(text: str) -> bytes:
    """Encode CSV. Text beyond ASCII gets a byte order mark, without which Excel misreads UTF-8."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "replace")


class _Verbatim(float):
    """A number that is written as it was typed."""

    text: str

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__


def as_cell(value: str) -> str | float:
    if not _PLAIN_NUMBER.fullmatch(value):
        return _as_text(value)
    number = _Verbatim(value)
    number.text = value
    return number


def _as_text(value: str) -> str:
    """Escape text that a spreadsheet would run as a formula, quoted or not."""
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
