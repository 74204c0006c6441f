"""Slurm's way to write many nodes: `gpu[01-03,07],big1`."""

from __future__ import annotations

import re
from itertools import product

from gpuferry.core.system.errors import FerryError

MOST_NAMES = 100_000  # Slurm itself takes no more than 65,536 nodes


def expand(hostlist: str) -> list[str]:
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        choices, combinations = [], 1
        for place, piece in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
            choices.append(numbers(piece) if place % 2 else [piece])
            combinations *= len(choices[-1])
            _check_count(len(names) + combinations, hostlist)
        names += map("".join, product(*choices))
    return names


def numbers(ranges: str) -> list[str]:
    """`01-03,07`. The first number of a range sets the width."""
    found: list[str] = []
    for first, last in re.findall(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", ranges):
        low, high = int(first), int(last or first)
        _check_count(len(found) + high - low + 1, ranges)
        found += (str(number).zfill(len(first)) for number in range(low, high + 1))
    return found


def _check_count(count: int, text: str) -> None:
    if count > MOST_NAMES:
        raise FerryError(f"the list {text[:60]} has more than {MOST_NAMES:,} members")
