"""Prints tables and JSON to stdout, and has the reporter for ferry's own messages."""

import json
from collections.abc import Sequence
from typing import Any

from gpuferry.jobs.reporter import ConsoleReporter, printable

reporter = ConsoleReporter()


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print plain columns, one line a row, so that `grep` and `awk` work on them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
