"""Slurm's way to write many nodes: `gpu[01-03,07],big1`."""

from __future__ import annotations

import re
from itertools import product


def expand(hostlist: str) -> list[str]:
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [numbers(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
        names += map("".join, product(*choices))
    return names


def numbers(ranges: str) -> list[str]:
    """`01-03,07`. The first number of a range sets the width."""
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]
