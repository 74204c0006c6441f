"""Tells the user about progress, warnings and errors, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol

from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.quantities import format_size

_PROGRESS_FROM_BYTES = 4 * 10**6


class Reporter(Protocol):
    """What the library needs in order to tell the user things."""

    def detail(self, text: str) -> None:
        """Give a detail that only `-v` shows."""

    def say(self, text: str) -> None:
        """Say what is happening, unless the user asked for quiet."""

    def warn(self, text: str) -> None:
        """Say what the user may not expect, even if they asked for quiet."""

    def progress(
        self, verb: str, total_bytes: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Show a transfer while the block runs."""


class WithoutBars:
    """A reporter with no progress bars, since several at once would garble the terminal."""

    def __init__(self, reporter: Reporter) -> None:
        self.detail, self.say, self.warn = reporter.detail, reporter.say, reporter.warn

    def progress(
        self, verb: str, total_bytes: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return nullcontext(lambda _: None)


class ConsoleReporter:
    """The `Reporter` of the command line and of the Python API."""

    def __init__(self, *, quiet: bool = False, verbose: bool = False) -> None:
        self.quiet, self.verbose = quiet and not verbose, verbose
        self._began = time.monotonic()
        self._warned: set[str] = set()

    def tune(self, *, quiet: bool, verbose: bool) -> None:
        self.verbose |= verbose
        self.quiet = (self.quiet or quiet) and not self.verbose

    def detail(self, text: str) -> None:
        if self.verbose:
            _write(f"ferry: [{time.monotonic() - self._began:.3f} s] {text}")

    def say(self, text: str) -> None:
        if not self.quiet:
            _write(f"ferry: {text}")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _write(f"warning: {text}")

    def error(self, text: str, hint: str | None = None) -> None:
        _write(f"error: {text}" + (f"\n  try: {hint}" if hint else ""))

    def failure(self, error: Exception) -> int:
        """Report what ended the command, and return the exit status for it."""
        if self.verbose:
            import traceback

            traceback.print_exception(error)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            hint = "free some space, or set FERRY_HOME to another disk"
            error = FerryError("the disk here is full, or your quota is", hint)
        elif isinstance(error, OSError):
            error = FerryError(str(error))
        elif not isinstance(error, FerryError):
            hint = "-v for a traceback to report"
            error = FerryError(f"a bug in ferry: {type(error).__name__}: {error}", hint)
        self.error(error.message, error.hint)
        return error.exit_status

    @contextmanager
    def progress(self, verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        if self.quiet or total_bytes < _PROGRESS_FROM_BYTES:
            yield lambda _: None
        elif not sys.stderr.isatty():
            self.say(f"{verb} {format_size(total_bytes)}")
            yield lambda _: None
        else:
            from rich import progress
            from rich.console import Console

            with progress.Progress(
                f"ferry: {verb}",
                progress.BarColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            ) as bar:
                task = bar.add_task(verb, total=total_bytes)
                yield lambda count: bar.advance(task, count)


def _write(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Replace control characters, so that text from a host cannot steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
