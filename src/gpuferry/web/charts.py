"""Computes the coordinates from which a template draws a line chart as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 44, 348, 10, 146  # within the template's viewBox
COLOURS = 8
_MOST_DOTS = 12
_STEPS = 4  # between an axis's ticks, roughly

_Point = Sequence[float | None]


class Line(NamedTuple):
    label: str
    points: Sequence[_Point]  # a gap where the second is None
    colour: int = 0  # from `COLOURS` on, grey and not in the legend


class Chart(NamedTuple):
    title: str
    caption: str
    paths: list[tuple[Line, str]]
    dots: list[tuple[Line, float, float]]  # of lines with few points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(
    title: str,
    caption: str,
    lines: Sequence[Line],
    *,
    least_top: float | None = None,
    x_label: Callable[[float], str] = lambda x: f"{x:,.10g}",
) -> Chart:
    """Lay out a chart. With `least_top`, it begins at zero and reaches at least that."""
    points = [(x, y) for line in lines for x, y in line.points if x is not None and y is not None]
    xs, ys = [x for x, _ in points] or [0], [y for _, y in points] or [0]
    ys += [] if least_top is None else [0, least_top]
    y_ticks, x_low, x_high = _ticks(min(ys), max(ys)), min(xs), max(max(xs), min(xs) + 1)

    def across(x: float) -> float:
        return round(LEFT + (x - x_low) / (x_high - x_low) * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (BOTTOM - TOP), 1)

    def path(line: Line) -> str:
        steps, is_new = [], True
        for x, y in line.points:
            if x is not None and y is not None:  # `h0` shows a point that is alone
                steps.append(f"M{across(x)} {up(y)}h0" if is_new else f"L{across(x)} {up(y)}")
            is_new = y is None
        return "".join(steps)

    x_ticks = [x for x in _ticks(x_low, x_high) if x_low <= x <= x_high and x == int(x)]
    return Chart(
        title,
        caption,
        [(line, path(line)) for line in lines],
        [
            (line, across(x), up(y))
            for line in lines
            for x, y in (line.points if len(line.points) <= _MOST_DOTS else ())
            if x is not None and y is not None
        ],
        [(across(x), x_label(x)) for x in x_ticks],
        [(up(y), f"{y:.4g}") for y in y_ticks],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers, from at most `low` to at least `high`."""
    low, high = (max(min(end, 1e300), -1e300) for end in (low, high))
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / _STEPS))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= _STEPS + 1)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
