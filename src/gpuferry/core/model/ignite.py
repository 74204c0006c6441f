"""An Ignite cache named by `--shards ignite:CACHE[:PORT]`, and where its partitions are."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json

USER, PASSWORD, OWNER = "IGNITE_USER", "IGNITE_PASSWORD", "IGNITE_OWNER"
CA_FILE, CERT_FILE, KEY_FILE = TLS_FILES = ("IGNITE_CA_FILE", "IGNITE_CERT_FILE", "IGNITE_KEY_FILE")

_PREFIX = "ignite:"
_USUAL_PORT = 10800
_MOST_NAMED = 8


class Cache(NamedTuple):
    name: str
    port: int

    @classmethod
    def named_by(cls, shards: str | None) -> Cache | None:
        """Parse the value of `--shards`. Return None if it is a pattern of files."""
        if not shards or not shards.startswith(_PREFIX):
            return None
        match = re.fullmatch(r"([^:].*?)(?::([0-9]+))?", shards[len(_PREFIX) :])
        if not match:
            raise UsageError(f"{shards!r} names no cache", "ignite:CACHE, or ignite:CACHE:PORT")
        port = int(match[2] or _USUAL_PORT)
        if not 0 < port < 65536:
            raise UsageError(f"{port} is not a port", f"that for thin clients, often {_USUAL_PORT}")
        return cls(match[1], port)


class Disagreement(FerryError):
    """Ignite's nodes disagree about a cache, as they briefly do when one joins or leaves."""


class Census(NamedTuple):
    """A cache's nodes and size at one time, kept to notice lost data later."""

    nodes: Sequence[str]
    generation: int  # goes up whenever a node joins or leaves
    rows: int


def readers(cache: Cache, views: Sequence[tuple[str, View | None]]) -> list[int]:
    """Return the positions in `views` of hosts that between them have every partition."""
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
    """Raise if rows were lost with a node. Ignite can replace a lost partition by an empty one."""
    if now.rows < earlier.rows and now._replace(rows=earlier.rows) != earlier:
        raise FerryError(
            f"Ignite's nodes have changed, and {cache.name} has {now.rows:,} of its "
            f"{earlier.rows:,} rows",
            "ferry resume once they are back, or ferry run --from this job to do without them",
        )


def _listed(partitions: Sequence[int]) -> str:
    numbers = ", ".join(map(str, partitions[:_MOST_NAMED]))
    more = ", …" if len(partitions) > _MOST_NAMED else ""
    return f"{count_of(len(partitions), 'partition')} ({numbers}{more})"


def _name(view: View, node: str) -> str:
    addresses = sorted(set(view.addresses.get(node, ())))
    routable = [a for a in addresses if not a.startswith(("127.", "0:0:0:0:0:0:0:1"))]
    return " or ".join(routable or addresses) or f"the node {node}"


class View(NamedTuple):
    """What one Ignite node reports about itself and a cache."""

    node: str  # its id in the cluster
    access: Json  # how `gpuferry.ignite` connects to this node
    topology: Sequence[int]
    primaries: Mapping[str, Sequence[int]]  # each node's primary partitions, by node id
    addresses: Mapping[str, Sequence[str]]  # each node's addresses, by node id
    rows: int  # in the whole cache

    @property
    def partitions(self) -> Sequence[int]:
        return self.primaries.get(self.node, ())
