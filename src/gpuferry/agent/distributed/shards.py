"""Partitions of the data: finding those on this node, and giving each to one node that has it."""

from __future__ import annotations

import glob
import heapq
import os
import re
import zlib
from pathlib import Path
from typing import Dict, Iterable, Mapping, NamedTuple

from gpuferry.agent.errors import FerryError

_SAMPLE_BYTES = 4096
_MOST_NAMED = 8


class Partition(NamedTuple):
    size: int
    checksum: int = 0  # of its first bytes


Holdings = Mapping[str, Mapping[str, Partition]]  # by node, and then by name
Assignment = Dict[str, "list[str]"]


def find(pattern: str) -> tuple[str, dict[str, Partition]]:
    """The folder in which the pattern begins, and what matches, by its path from there."""
    whole = Path.home() / os.path.expanduser(pattern)
    top = next(folder for folder in whole.parents if not re.search(r"[*?[]", str(folder)))
    found = {}
    for path in glob.iglob(str(whole), recursive=True):
        try:
            found[os.path.relpath(path, top)] = _measure(path)
        except OSError as error:
            raise FerryError(f"cannot read the partition {path}: {error.strerror}") from None
    folders = {str(folder) for name in found for folder in Path(name).parents}
    return str(top), {name: found[name] for name in found.keys() - folders}  # as `**` lists both


def assign(holdings: Holdings) -> Assignment:
    """The least choice first, and the large before the small: each to its least loaded holder."""
    holders: dict[str, list[str]] = {}
    sizes: dict[str, int] = {}
    for node, partitions in holdings.items():
        for name, partition in partitions.items():
            holders.setdefault(name, []).append(node)
            sizes[name] = max(partition.size, 1)
    loads = dict.fromkeys(holdings, 0)
    owners = {}
    in_order = sorted(holders, key=lambda name: (len(holders[name]), -sizes[name], name))
    for name in in_order:
        owners[name] = min(holders[name], key=loads.__getitem__)
        loads[owners[name]] += sizes[name]
    while _even_out(in_order, holders, sizes, owners, loads):
        pass
    assignment: Assignment = {node: [] for node in holdings}
    for name in sorted(owners):
        assignment[owners[name]].append(name)
    return assignment


def require_alike(holdings: Holdings) -> None:
    """Taking two different files for copies would leave one of them out of the training."""
    first: dict[str, tuple[str, Partition]] = {}
    for host, partitions in holdings.items():
        for name, partition in partitions.items():
            other_host, other = first.setdefault(name, (host, partition))
            if other != partition:
                raise FerryError(
                    f"the partition {name} on {host} is not the same as that on {other_host}",
                    "mend the copy, or give different partitions different names",
                )


def require_all(names: Iterable[str], holdings: Holdings) -> None:
    if missing := set(names).difference(*holdings.values()):
        listed = ", ".join(heapq.nsmallest(_MOST_NAMED, missing))
        more = f", and {len(missing) - _MOST_NAMED:,} more" * (len(missing) > _MOST_NAMED)
        raise FerryError(
            f"no node that is left has a copy of {listed}{more}",
            "ferry resume, once a node with those partitions is back",
        )


def _even_out(
    names: Iterable[str],
    holders: Mapping[str, list[str]],
    sizes: Mapping[str, int],
    owners: dict[str, str],
    loads: dict[str, int],
) -> bool:
    """Move each partition whose move narrows a gap. False if there was none."""
    has_moved = False
    for name in names:
        owner, lightest = owners[name], min(holders[name], key=loads.__getitem__)
        if loads[lightest] + sizes[name] < loads[owner]:
            loads[owner] -= sizes[name]
            loads[lightest] += sizes[name]
            owners[name], has_moved = lightest, True
    return has_moved


def _measure(path: str) -> Partition:
    if os.path.isdir(path):
        inside = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
        return Partition(sum(map(os.path.getsize, inside)))
    with open(path, "rb") as file:
        return Partition(os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_SAMPLE_BYTES)))
