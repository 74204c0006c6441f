"""Lists and ranks a sweep's trials, and exports them as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.state import State
from gpuferry.link.client import AgentClient

CALLS_AT_ONCE = 8
_LESS_IS_BETTER = re.compile(
    r"(loss(es)?|error|entropy|perplexity|divergence)(?![a-z])"
    r"|(?<![a-z])(err|cost|time|latency"
    r"|mae|mse|rmse|mape|msle|nll|ppl|wer|cer|fid|bpb|bpc|eer)(?![a-z])"
)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+)?")


class Metric(NamedTuple):
    name: str
    less_is_better: bool

    @classmethod
    def parse(cls, text: str) -> "Metric":
        """Parse `NAME`, `NAME:min` or `NAME:max`."""
        name, _, direction = text.rpartition(":")
        if name and direction in ("min", "max"):
            return cls(name, direction == "min")
        return cls(text, bool(_LESS_IS_BETTER.search(text.lower())))


def metric_of(report: JobReport | None, typed: str | None) -> Metric | None:
    text = typed or (report and report.metric)
    return Metric.parse(text) if text else None


def figure(metrics: Mapping[str, float | None], name: str) -> str:
    if name not in metrics:
        return "-"
    return "nan" if metrics[name] is None else f"{metrics[name]:.6g}"


def fetch(agent: AgentClient, sweep_id: str, metric: Metric | None = None) -> list[TrialReport]:
    return ranked(agent.trials(sweep_id, with_metrics=metric is not None), metric)


def ranked(trials: list[TrialReport], metric: Metric | None) -> list[TrialReport]:
    """Sort the trials by the metric: those that succeeded first, then others with a value."""
    if metric is None:
        return trials

    def rank(trial: TrialReport) -> tuple[bool, bool, float]:
        value = trial.metrics.get(metric.name)
        signed = (value or 0) * (1 if metric.less_is_better else -1)
        return value is None, trial.state != State.SUCCEEDED, signed

    return sorted(trials, key=rank)


def as_csv(trials: Sequence[TrialReport], metric: Metric | None) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    names, figures = list(trials[0].parameters), [metric.name] if metric else []
    taken = {"job", "state", *figures}
    headings = [f"{{{name}}}" if name in taken else name for name in names]
    writer.writerow(map(_as_text, ["job", "state", *headings, *figures]))
    for trial in trials:
        values = [_as_cell(trial.parameters[name]) for name in names]
        writer.writerow([trial.id, trial.state, *values, *map(trial.metrics.get, figures)])
    # Without the mark, Excel reads UTF-8 as something else.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "replace")


class _Verbatim(float):
    """A number that is written as it was typed."""

    text: str

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__


def _as_cell(value: str) -> str | float:
    if not _PLAIN_NUMBER.fullmatch(value):
        return _as_text(value)
    number = _Verbatim(value)
    number.text = value
    return number


def _as_text(value: str) -> str:
    """Escape text that a spreadsheet would run as a formula, quoted or not."""
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
