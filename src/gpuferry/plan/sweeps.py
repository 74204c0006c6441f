"""Makes the trials of a sweep: from a grid, at random from ranges, or from a CSV table."""

import csv
import io
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.plan import PLACEHOLDER, Sweep
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.spec import Spec

MAX_TRIALS = 10_000

_NAME = re.compile(r"[^\W\d][\w.-]*")
_LARGEST = 1e300
_NUMBER = r"[-+]?(?:\d{1,300}(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})\.\.({_NUMBER})")
_Line = tuple[int, list[str]]

_UNIT = (
    r"(?i)|[-\u2013%#]|\[[^\d\]]*\]|\([^\d)]*\)|[a-z]+/[a-z]+|1/\w+|[mµunk]?s|sec|min|h|px|[kmgt]i?b"
    r"|[kmg]?hz|[cmk]?m|k?g|(second|minute|hour|pixel|sample|image|epoch|step|token|unit|layer)s?"
)
_DELIMITERS = ",;\t|"


class _Range(NamedTuple):
    """A range of `--grid`, such as `1..5` or `log:1e-5..1e-2`."""

    low: float
    high: float
    is_whole: bool
    is_logarithmic: bool
    width: int  # the zero-padded width of a whole number, as in 01..10

    def each(self, name: str) -> list[str]:
        if not self.is_whole or self.is_logarithmic:
            raise UsageError(
                f"--grid: the range of {name} is not of whole numbers, so it has no steps",
                "--random N to draw from it, or a list",
            )
        _check_size(int(self.high - self.low) + 1)
        return [str(n).zfill(self.width) for n in range(int(self.low), int(self.high) + 1)]

    def draw(self, rng: random.Random) -> str:
        if self.is_logarithmic:
            value = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
        elif self.is_whole:
            value = rng.randint(int(self.low), int(self.high))
        else:
            value = rng.uniform(self.low, self.high)
        return str(round(value)).zfill(self.width) if self.is_whole else f"{value:.6g}"


def build(
    grid: Sequence[str],
    draws: int | None,
    table: Path | None,
    seed: int | None,
    warn: Callable[[str], None] = lambda _: None,
) -> tuple[Sweep, list[str]]:
    """Cross each row of the table with each point of the grid. Also return the grid's names."""
    axes = dict(map(_axis, grid))
    names: list[str] = []
    rows: list[list[str]] = [[]]
    if table:
        names, rows = read_table(table, MAX_TRIALS)
        if _begins_with_units(rows):
            units = ", ".join(rows.pop(0))
            warn(f"the row {units} of {textfiles.shown(table)} is taken for units, not a trial")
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


def _begins_with_units(rows: Sequence[Sequence[str]]) -> bool:
    """Say whether the first row has a unit, or nothing, above each column of numbers."""
    numeric = [
        first
        for first, *rest in zip(*rows, strict=True)
        if rest and all(re.fullmatch(_NUMBER, cell) for cell in rest)
    ]
    return any(numeric) and all(re.fullmatch(_UNIT, cell) for cell in numeric)


def spelt_as_used(sweep: Sweep, spec: Spec) -> Sweep:
    """Give each unused name the spelling of a placeholder that differs from it only in case."""
    used = _placeholders(spec)
    others = {name.casefold(): name for name in used if name not in sweep.names}
    names = [n if n in used else others.pop(n.casefold(), n) for n in sweep.names]
    return sweep._replace(names=names)


def unused_names(sweep: Sweep, spec: Spec) -> list[str]:
    return [name for name in sweep.names if name not in _placeholders(spec)]


def _placeholders(spec: Spec) -> list[str]:
    return re.findall(PLACEHOLDER, "\0".join([*spec.program.words[1:], *spec.options.env.values()]))


def stray_placeholders(sweep: Sweep, spec: Spec) -> list[str]:
    """Return each `{NAME}` that is a whole argument but no name of the sweep."""
    found = (
        re.fullmatch(r"(?:[\w.+-]+=)?\{(\w+(?::[\w.]+)?)\}", word)
        for word in spec.program.words[1:]
    )
    return [match[1] for match in found if match and match[1] not in sweep.names]


def _axis(text: str) -> tuple[str, list[str] | _Range]:
    name, equals, values = (part.strip() for part in text.partition("="))
    if not (equals and values and _NAME.fullmatch(name)):
        raise UsageError(f"--grid: {text!r} is not NAME=A,B,...", "--grid lr=0.1,0.01")
    if whole := _range(values):
        return name, whole
    items = _split(values)
    if "" in items:
        raise UsageError(
            f"--grid: {text!r} has an empty value", 'no spaces, or "" for an empty one'
        )
    listed: list[str] = []
    for item in items:
        if part := _range(item):
            listed += part.each(name)
            _check_size(len(listed))
        else:
            listed.append(item[1:-1] if re.fullmatch(r'".*"', item) else item)
    return name, listed


def _range(text: str) -> _Range | None:
    match = _RANGE.fullmatch(text)
    if not (match or re.fullmatch(r"(log:)?[-+\d.e]*\d\.\.[-+\d.e]*", text)):
        return None
    if not match or _number(match[2]) > _number(match[3]) or (match[1] and float(match[2]) <= 0):
        raise UsageError(f"--grid: {text} is not a range", "LOW..HIGH; with log:, above zero")
    low, high = _number(match[2]), _number(match[3])
    if max(-low, high) > _LARGEST:
        raise UsageError(f"--grid: {text} goes beyond {_LARGEST:g}", "a narrower range")
    is_whole = isinstance(low, int) and isinstance(high, int)
    width = len(match[2]) if match[2].startswith("0") else 0
    return _Range(low, high, is_whole, bool(match[1]), width)


def _number(text: str) -> float:
    """Parse a number, as an int if it is one, since a float would round a long seed."""
    return float(text) if re.search(r"[.eE]", text) else int(text)


def _split(values: str) -> list[str]:
    """Split at the commas outside brackets and double quotes: `[64,64],[128]` is two values."""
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
    lists = [a.each(name) if isinstance(a, _Range) else a for name, a in axes.items()]
    _check_size(math.prod(map(len, lists)))
    return list(product(*lists))


def _drawn(
    axes: dict[str, list[str] | _Range], draws: int, rng: random.Random
) -> list[Sequence[str]]:
    """Draw distinct points. A small space can give fewer than were asked for."""
    _check_size(draws)
    points: dict[Sequence[str], None] = {}
    for _ in range(50 * draws):
        values = (a.draw(rng) if isinstance(a, _Range) else rng.choice(a) for a in axes.values())
        points[tuple(values)] = None
        if len(points) == draws:
            break
    return list(points)


def _check_size(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UsageError(
            f"that is {trials:,} trials, and a sweep can have {MAX_TRIALS:,}",
            "fewer values, or --random N with N up to that",
        )


def read_table(path: Path, most_rows: int) -> tuple[list[str], list[list[str]]]:
    """Return the column names and the rows of a CSV file. Values stay the text that they are.

    Reading stops early in a file with far more than `most_rows` rows.
    """
    shown = textfiles.shown(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{shown} is a workbook", "save its sheet as CSV")
    text = _spreadsheet_text(path)
    most_lines = 2 * most_rows  # leaves room for titles and repeated headers
    try:
        readings = ((d, list(islice(_csv_lines(text, d), most_lines))) for d in _DELIMITERS)
        delimiter, lines = max(readings, key=_regularity)
    except csv.Error as error:
        raise UsageError(f"{shown} is not CSV: {error}") from None
    if len(lines) == most_lines:
        raise UsageError(
            f"{shown} has more than the {most_rows:,} trials that a sweep can have",
            "a sweep for each part of it",
        )
    if len(lines) < 2:
        raise UsageError(
            f"{shown} has no trials", "a line of names, and then a line for each trial"
        )
    # Skip title lines, which fill one cell, and leftover columns, which have no name.
    first = next((i for i, (_, cells) in enumerate(lines[:-1]) if sum(map(bool, cells)) > 1), 0)
    (header_line, header), *body = lines[first:]
    used = [i for i, name in enumerate(header) if name]
    names = [header[i] for i in used]
    if number := next((name for name in names if re.fullmatch(r"[-+\d.,e]*\d", name)), None):
        raise UsageError(
            f"{shown}, line {header_line}: {number} is no name",
            "a first line with a name for each column, and points rather than commas in decimals",
        )
    rows = []
    for line, cells in body:
        _check_row(f"{shown}, line {line}", header, cells, delimiter)
        rows.append([cells[i] for i in used])
    return names, [row for row in rows if row != names]


def _spreadsheet_text(path: Path) -> str:
    """Decode a table. Excel saves plain CSV as Windows-1252, which `read_text` does not read."""
    from ftfy import guess_bytes  # too slow to import for every launch

    try:
        text, _ = guess_bytes(textfiles.read_bytes(path))
    except UnicodeDecodeError:  # UTF-16 that is cut short
        raise UsageError(f"{textfiles.shown(path)} is damaged", "save it as CSV again") from None
    return text.removeprefix("\ufeff").replace("\0", "")  # no argument can hold a NUL


def _csv_lines(text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (
        (line, cells)
        for line, cells in lines
        if any(cells) and not re.match(r"# |#$|sep=.?$", cells[0])
    )


def _regularity(reading: tuple[str, list[_Line]]) -> tuple[int, int]:
    """Score a delimiter. The right one splits the most lines, including the header."""
    widths = [len(cells) for _, cells in reading[1]]
    is_split = any(width > 1 for width in widths[:-1][:3])
    return (sum(width > 1 for width in widths), min(widths)) if is_split else (0, 0)


def _check_row(where: str, header: list[str], cells: list[str], delimiter: str) -> None:
    named = [i for i, name in enumerate(header) if name]
    has_index = not header[0]  # as pandas writes it
    stray = [c for i, c in enumerate(cells) if c and i not in named and (i or not has_index)]
    if stray or len(cells) <= named[-1]:
        raise UsageError(
            f"{where}: its values do not match the columns {', '.join(filter(None, header))}",
            f'one for each, in "quotes" if it has a {delimiter!r} in it',
        )
    if re.fullmatch(r"(grand )?totals?:?", cells[0], re.IGNORECASE):
        raise UsageError(f"{where} is a total, not a trial", "delete that line")
    for cell in cells if delimiter != "," else ():
        if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell):
            raise UsageError(
                f"{where}: {cell} could be a decimal number, or a list",
                f"{cell.replace(',', '.')} for a number; for a list, a file separated by commas",
            )
