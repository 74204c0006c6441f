"""Partitions of the data: finding those on this node, and giving each to one node that has it."""

from __future__ import annotations

import glob
import os
import re
import zlib
from itertools import chain, takewhile
from operator import attrgetter
from pathlib import Path
from typing import Callable, Dict, Iterable, Mapping, NamedTuple

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import first_few

# This variable replaces the pattern if the scheduler has put the partitions on the node.
STAGED = "_FERRY_PARTITIONS"

_SAMPLE_BYTES = 4096
_MOST_NAMED = 8


class Partition(NamedTuple):
    size: int
    checksum: int = 0  # of its first bytes


Holdings = Mapping[str, Mapping[str, Partition]]  # by node, and then by name
Assignment = Dict[str, "list[str]"]


def find(pattern: str) -> tuple[str, dict[str, Partition]]:
    """Return the folder in which the pattern begins, and its matches by their paths from there."""
    whole = Path.home() / os.path.expanduser(pattern)
    top = next(folder for folder in whole.parents if not re.search(r"[*?[]", str(folder)))
    found = {}
    for path in glob.iglob(str(whole), recursive=True):
        try:
            found[os.path.relpath(path, top)] = _measure(path)
        except OSError as error:
            raise FerryError(f"cannot read the partition {path}: {error.strerror}") from None
    folders = {str(folder) for name in found for folder in Path(name).parents}
    # `**` matches both a folder and its contents, so such folders are dropped.
    return str(top), {name: found[name] for name in found.keys() - folders}


def assign(holdings: Holdings, host_of: Callable[[str], str] = str) -> Assignment:
    """Give each partition to the least loaded node that has it, then even out the loads.

    Partitions with the fewest copies go first, and among those the largest.
    """
    by_choice: dict[int, list[_Item]] = {}
    for item in _items(holdings, host_of):
        by_choice.setdefault(len(item.holders), []).append(item)
    loads = [0] * len(holdings)
    for _, items in sorted(by_choice.items()):
        items.sort(key=attrgetter("size"), reverse=True)
        for item in items:
            item.owner = min(item.holders, key=loads.__getitem__)
            loads[item.owner] += item.size
    while sum(_even_out(reversed(items), loads) for items in by_choice.values()):
        pass
    shares: list[list[str]] = [[] for _ in holdings]
    for item in chain(*by_choice.values()):
        shares[item.owner].append(item.name)
    return dict(zip(holdings, map(sorted, shares)))


def require_all(names: Iterable[str], holdings: Holdings) -> None:
    if missing := set(names).difference(*holdings.values()):
        raise FerryError(
            f"no node that is left has a copy of {first_few(sorted(missing), _MOST_NAMED)}",
            "ferry resume, once a node with those partitions is back",
        )


class _Item:
    """A partition that is being assigned. Nodes go by their numbers."""

    __slots__ = ("holders", "name", "owner", "partition", "size")

    def __init__(self, name: str, partition: Partition, holder: int) -> None:
        self.name, self.partition, self.size = name, partition, partition.size or 1
        self.owner = holder
        self.holders: tuple[int, ...] = (holder,)


def _items(holdings: Holdings, host_of: Callable[[str], str]) -> Iterable[_Item]:
    """Group copies by name, and refuse two that differ: one would be left out of the training."""
    items: dict[str, _Item] = {}
    for number, (node, partitions) in enumerate(holdings.items()):
        for name, partition in partitions.items():
            if (item := items.get(name)) is None:
                items[name] = _Item(name, partition, number)
            elif item.partition == partition:
                item.holders += (number,)
            else:
                host, other_host = host_of(node), host_of(list(holdings)[item.owner])
                raise FerryError(
                    f"the partition {name} on {host} is not the same as that on {other_host}",
                    "mend the copy, or give different partitions different names",
                )
    return items.values()


def _even_out(small_first: Iterable[_Item], loads: list[int]) -> bool:
    """Move each partition whose move narrows a gap. Return whether any moved."""
    has_moved, widest_gap = False, max(loads, default=0) - min(loads, default=0)
    for item in takewhile(lambda item: item.size < widest_gap, small_first):
        lightest = min(item.holders, key=loads.__getitem__)
        if loads[lightest] + item.size < loads[item.owner]:
            loads[item.owner] -= item.size
            loads[lightest] += item.size
            item.owner, has_moved = lightest, True
    return has_moved


def _measure(path: str) -> Partition:
    if os.path.isdir(path):
        inside = sorted(f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
        listing = os.fsencode("\0".join(name[len(path) :] for name in inside))
        samples = (_measure(name).checksum for name in (*inside[:1], *inside[1:][-1:]))
        return Partition(sum(map(os.path.getsize, inside)), zlib.crc32(listing) + sum(samples))
    with open(path, "rb") as file:
        return Partition(os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_SAMPLE_BYTES)))
