"""From what each host's Ignite node says, to the partitions that each host reads. Pure."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from gpuferry.agent.errors import FerryError
from gpuferry.agent.ignite.beside import View
from gpuferry.agent.ignite.cache import Cache
from gpuferry.agent.quantities import count_of

_MOST_NAMED = 8


class Disagreement(FerryError):
    """For a moment, that is usual when a node joins or leaves."""


class Census(NamedTuple):
    """The cache as it was found at one time."""

    nodes: Sequence[str]
    generation: int  # goes up whenever a node joins or leaves
    rows: int


def readers(cache: Cache, views: Sequence[tuple[str, View | None]]) -> list[int]:
    """Of hosts and their views, the places of those that between them have every partition."""
    seen = [(host, view) for host, view in views if view]
    if not seen:
        raise FerryError(
            f"no Ignite node listens on port {cache.port} of {', '.join(h for h, _ in views)}",
            f"--on with Ignite's hosts, or ignite:{cache.name}:PORT with its port for thin clients",
        )
    first_host, first = seen[0]
    for host, view in seen:
        if (view.topology, view.primaries) != (first.topology, first.primaries):
            raise Disagreement(
                f"the Ignite nodes on {first_host} and {host} disagree on where {cache.name} is",
                "hosts of one Ignite cluster, when no node is joining or leaving it",
            )
    places: dict[str, int] = {}
    for place, (_, own) in enumerate(views):
        if own and own.partitions:
            places.setdefault(own.node, place)  # two hosts may be one machine
    outside = [
        f"{_listed(partitions)} on {_name(first, node)}"
        for node, partitions in sorted(first.primaries.items())
        if partitions and node not in places
    ]
    if outside:
        if silent := [host for host, view in views if not view]:
            outside.append(f"nothing listens on port {cache.port} of {', '.join(silent)}")
        raise FerryError(
            f"{cache.name} has partitions where the job has no worker: {'; '.join(outside)}",
            "--on with every host of the cache, each with one Ignite node that is running",
        )
    return list(places.values())


def census_of(view: View) -> Census:
    return Census(sorted(view.primaries), view.topology[0], view.rows)


def require_whole(cache: Cache, earlier: Census, now: Census) -> None:
    """Without backups or persistence, Ignite replaces a lost partition with an empty one."""
    if now.rows < earlier.rows and now._replace(rows=earlier.rows) != earlier:
        raise FerryError(
            f"Ignite's nodes have changed, and {cache.name} has {now.rows:,} of its "
            f"{earlier.rows:,} rows",
            "ferry resume once they are back, or ferry run --from this job to do without them",
        )


def _listed(partitions: Sequence[int]) -> str:
    numbers = ", ".join(map(str, partitions[:_MOST_NAMED]))
    more = ", …" * (len(partitions) > _MOST_NAMED)
    return f"{count_of(len(partitions), 'partition')} ({numbers}{more})"


def _name(view: View, node: str) -> str:
    addresses = sorted(set(view.addresses.get(node, ())))
    telling = [a for a in addresses if not a.startswith(("127.", "0:0:0:0:0:0:0:1"))]
    return " or ".join(telling or addresses) or f"the node {node}"
