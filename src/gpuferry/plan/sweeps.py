"""The trials of a sweep: from a grid, at random over ranges, or from a table."""

import math
import random
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gpuferry.agent.errors import UsageError
from gpuferry.agent.plan import Sweep
from gpuferry.plan.spec import Spec

MAX_TRIALS = 10_000

_NAME = re.compile(r"[^\W\d][\w.-]*")
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})\.\.({_NUMBER})")


class _Range(NamedTuple):
    low: float
    high: float
    is_whole: bool
    is_logarithmic: bool

    def draw(self, chance: random.Random) -> str:
        if self.is_logarithmic:
            value = math.exp(chance.uniform(math.log(self.low), math.log(self.high)))
        elif self.is_whole:
            value = chance.randint(int(self.low), int(self.high))
        else:
            value = chance.uniform(self.low, self.high)
        return str(round(value)) if self.is_whole else f"{value:.6g}"


def build(
    grid: Sequence[str], draws: int | None, table: Path | None, seed: int | None
) -> tuple[Sweep, list[str]]:
    """Each row of the table meets each point of the grid. Also gives the names from the grid."""
    axes = dict(map(_axis, grid))
    names: list[str] = []
    rows: list[list[str]] = [[]]
    if table:
        from gpuferry.plan import trials_table

        names, rows = trials_table.read(table)
    elif not grid:
        raise UsageError(
            "a sweep needs --grid or --trials", "--grid lr=0.1,0.01 train.py --lr {lr}"
        )
    given = [*names, *(text.partition("=")[0].strip() for text in grid)]
    if twice := next((name for name in given if given.count(name) > 1), None):
        raise UsageError(f"{twice} is given twice", f"all its values in one --grid {twice}=A,B")
    if draws and not grid:
        raise UsageError(
            "--random draws from ranges, and there is none", "--grid lr=log:1e-5..1e-2"
        )
    points = _drawn(axes, draws, random.Random(seed)) if draws else _combinations(axes)
    _check_size(len(rows) * len(points))
    return Sweep([*names, *axes], [[*row, *point] for row in rows for point in points]), list(axes)


def unused_names(sweep: Sweep, spec: Spec) -> list[str]:
    text = "\0".join([*spec.program.words[1:], *spec.options.env.values()])
    return [name for name in sweep.names if f"{{{name}}}" not in text]


def stray_placeholders(sweep: Sweep, spec: Spec) -> list[str]:
    """Arguments that are nothing but a `{NAME}` that the sweep does not have."""
    found = (re.fullmatch(r"(?:[\w.+-]+=)?\{(\w+)\}", word) for word in spec.program.words[1:])
    return [match[1] for match in found if match and match[1] not in sweep.names]


def _axis(text: str) -> tuple[str, list[str] | _Range]:
    name, equals, values = (part.strip() for part in text.partition("="))
    if not (equals and values and _NAME.fullmatch(name)):
        raise UsageError(f"--grid: {text!r} is not NAME=A,B,...", "--grid lr=0.1,0.01")
    if match := _RANGE.fullmatch(values):
        low, high = float(match[2]), float(match[3])
        if low > high or (match[1] and low <= 0):
            raise UsageError(f"--grid: {values} is not a range", "LOW..HIGH; with log:, above zero")
        return name, _Range(low, high, not re.search(r"[.eE]", match[2] + match[3]), bool(match[1]))
    items = _split(values)
    if "" in items:
        raise UsageError(
            f"--grid: {text!r} has an empty value", 'no spaces, or "" for an empty one'
        )
    return name, [item[1:-1] if re.fullmatch(r'".*"', item) else item for item in items]


def _split(values: str) -> list[str]:
    """At commas, but for those in brackets and double quotes: `[64,64],[128]` is two."""
    items, depth, is_quoted = [""], 0, False
    for letter in values:
        is_quoted ^= letter == '"'
        if not is_quoted:
            depth += (letter in "([{") - (letter in ")]}" and depth > 0)
        if letter == "," and not (depth or is_quoted):
            items.append("")
        else:
            items[-1] += letter
    if depth or is_quoted:
        raise UsageError(f"--grid: a bracket or a quote in {values} is not closed")
    return [item.strip() for item in items]


def _combinations(axes: dict[str, list[str] | _Range]) -> list[Sequence[str]]:
    lists = []
    for name, axis in axes.items():
        if isinstance(axis, _Range):
            if not axis.is_whole or axis.is_logarithmic:
                raise UsageError(f"--grid: {name} has no end of values", "--random N, or a list")
            _check_size(int(axis.high - axis.low) + 1)
            axis = list(map(str, range(int(axis.low), int(axis.high) + 1)))
        lists.append(axis)
    _check_size(math.prod(map(len, lists)))
    return list(product(*lists))


def _drawn(
    axes: dict[str, list[str] | _Range], draws: int, chance: random.Random
) -> list[Sequence[str]]:
    """No point twice, so a small space can give fewer than were asked for."""
    _check_size(draws)
    points: dict[Sequence[str], None] = {}
    for _ in range(50 * draws):
        values = (
            a.draw(chance) if isinstance(a, _Range) else chance.choice(a) for a in axes.values()
        )
        points[tuple(values)] = None
        if len(points) == draws:
            break
    return list(points)


def _check_size(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UsageError(
            f"that is {trials:,} trials, and a sweep can have {MAX_TRIALS:,}", "--random N"
        )
