"""How the library tells the user things."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from gpuferry.link.transfer import Advance


class Reporter(Protocol):
    def detail(self, text: str) -> None:
        """Of interest only when something is being looked into."""

    def say(self, text: str) -> None:
        """What is happening."""

    def warn(self, text: str) -> None:
        """What the user may not expect, and should hear even when asking for quiet."""

    def progress(self, verb: str, total_bytes: int) -> AbstractContextManager[Advance]:
        """Show a transfer while the block runs."""


class WithoutBars:
    """Several at once would garble the terminal."""

    def __init__(self, reporter: Reporter) -> None:
        self.detail, self.say, self.warn = reporter.detail, reporter.say, reporter.warn

    def progress(self, verb: str, total_bytes: int) -> AbstractContextManager[Advance]:
        return nullcontext(lambda _: None)
