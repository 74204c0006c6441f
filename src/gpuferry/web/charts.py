"""Describes line charts, which `static/charts.js` has Plotly draw."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.metric import Metric
from gpuferry.core.system.records import Json
from gpuferry.jobs import views

MOST_OVERLAID = 24
_MOST_OVERLAYS = 12
_COLOURS = ("#3b82f6", "#e8832a", "#2ba35f", "#dd4f6b", "#9b6df0", "#1fa9b8", "#b59b1c", "#a8735a")
_DASHES = ("", "7 4", "2 4")  # as SVG takes them
_TIME_UNITS = ((" d", 86400), (" h", 3600), (" min", 60), (" s", 1))

_Points = Sequence[Sequence[float | None]]  # (x, y) pairs; a y of None is a gap


class Pen(NamedTuple):
    """How one run is drawn and named in all charts of a group."""

    key: str
    label: str
    number: int

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def dash(self) -> str:
        return _DASHES[self.number // len(_COLOURS) % len(_DASHES)]


class Chart(NamedTuple):
    title: str
    caption: str
    lines: Sequence[tuple[Pen, _Points]]
    least_top: float | None = None  # if given, the y axis runs from zero to at least this value
    x_unit: str = ""

    @property
    def spec(self) -> Json:
        return {
            "lines": [
                {"key": p.key, "label": p.label, "colour": p.colour, "dash": p.dash, "points": line}
                for p, line in self.lines
            ],
            "leastTop": self.least_top,
            "xUnit": self.x_unit,
            "isLoss": Metric.parse(self.title).less_is_better,
        }


def library_path() -> Path:
    """Return where Plotly's script is, without the cost of importing its Python package."""
    if not (package := find_spec("plotly")) or not package.origin:
        raise ModuleNotFoundError(name="plotly")
    return Path(package.origin).with_name("package_data") / "plotly.min.js"


def of_job(curves: Sequence[Json]) -> list[Chart]:
    """Return a chart for each name among a job's curves, with training and validation together."""
    pens: dict[str, Pen] = {}
    by_name: dict[tuple[str, str], list[tuple[Pen, _Points]]] = {}
    for curve in curves:
        pen = pens.setdefault(curve["run"], Pen(curve["run"], curve["run"], len(pens)))
        by_name.setdefault((curve["name"], curve["axis"]), []).append((pen, curve["points"]))
    return _charts(by_name, None)


def overlaid(curves: Sequence[tuple[Pen, Sequence[Json]]], first: Metric | None) -> list[Chart]:
    """Return a chart for each metric, with a line for each run, whatever its log is named."""
    by_name: dict[tuple[str, str], list[tuple[Pen, _Points]]] = {}
    for pen, of_run in curves:
        by_length = sorted(of_run, key=lambda curve: len(curve["points"]))
        for key, curve in {(curve["metric"], curve["axis"]): curve for curve in by_length}.items():
            by_name.setdefault(key, []).append((pen, curve["points"]))
    return _charts(by_name, first)[:_MOST_OVERLAYS]


def of_resource(figure: views.Figure, used: Json) -> Chart:
    of_figure = used[figure.key]
    unit, unit_s = next(u for u in _TIME_UNITS if used["seconds"] >= 3 * u[1] or u[1] == 1)
    step = used["seconds"] / unit_s / max(len(of_figure["course"]) - 1, 1)
    points = [(n * step, y and y * figure.scale) for n, y in enumerate(of_figure["course"])]
    return Chart(
        f"{figure.title}, {figure.unit}",
        f"peak {figure.text(of_figure['peak'])}, mean {figure.text(of_figure['mean'])}",
        [(Pen(figure.key, "", 0), points)],
        figure.least_top,
        unit,
    )


def _charts(
    by_name: dict[tuple[str, str], list[tuple[Pen, _Points]]], first: Metric | None
) -> list[Chart]:
    def precedence(name_and_axis: tuple[str, str]) -> tuple[bool, bool, tuple[str, str]]:
        name = name_and_axis[0]
        return not (first and first.name_in([name])), "loss" not in name, name_and_axis

    drawn = []
    for name, axis in sorted(by_name, key=precedence):
        lines = by_name[name, axis]
        gaps = [x for _, points in lines for x, y in points if x is not None and y is None]
        divergence = f"; not finite at {min(gaps):,.10g}" if gaps else ""
        drawn.append(Chart(name, f"by {axis}{divergence}", lines))
    return drawn
