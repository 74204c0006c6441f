"""A measured figure and its target."""

import statistics
from typing import NamedTuple

ROUNDS = 11


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def is_met(self):
        return (self.at_least or float("-inf")) <= self.value <= (self.at_most or float("inf"))

    def __str__(self):
        bound = f"<= {self.at_most}" if self.at_most else f">= {self.at_least}"
        has_target = self.at_most or self.at_least
        verdict = f"{'met' if self.is_met else 'MISSED'} ({bound})" if has_target else ""
        return f"{self.what:<44}{self.value:>7.2f} {self.unit:<3} {verdict:<17}{self.detail}"


def medians(*actions):
    """Of what each returns. They take turns, after a round that warms up."""
    rounds = [[action() for action in actions] for _ in range(ROUNDS + 1)]
    return map(statistics.median, zip(*rounds[1:], strict=True))
