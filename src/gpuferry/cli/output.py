"""Prints tables and JSON to stdout, and has the reporter for ferry's own messages."""

import json
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

from gpuferry.jobs.reporter import ConsoleReporter, printable

reporter = ConsoleReporter()


def standard_streams() -> dict[str, BinaryIO]:
    """Return the streams to which a job's own logs go, by the logs' names."""
    return {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print plain columns, one line a row, so that `grep` and `awk` work on them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
