"""A CSV file of trials, as people and spreadsheets save one. Values stay the text that they are."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles

_Line = tuple[int, list[str]]

_DELIMITERS = ",;\t|"


def read(path: Path, most_rows: int) -> tuple[list[str], list[list[str]]]:
    """The names of its columns, and its rows. Far more than `most_rows` are not even read."""
    shown = textfiles.shown(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{shown} is a workbook", "save its sheet as CSV")
    text = textfiles.read_text(path).replace("\0", "")  # no argument can hold one
    most_lines = 2 * most_rows  # titles and repeated headers are no trials
    try:
        readings = ((d, list(islice(_lines(text, d), most_lines))) for d in _DELIMITERS)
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
    # A title fills one cell, and a column that a spreadsheet has left behind, none.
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


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (
        (line, cells)
        for line, cells in lines
        if any(cells) and not re.match(r"# |#$|sep=.?$", cells[0])
    )


def _regularity(reading: tuple[str, list[_Line]]) -> tuple[int, int]:
    """The right delimiter splits the most lines, the header among them."""
    widths = [len(cells) for _, cells in reading[1]]
    is_split = any(width > 1 for width in widths[:-1][:3])
    return is_split * sum(width > 1 for width in widths), is_split * min(widths, default=0)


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
