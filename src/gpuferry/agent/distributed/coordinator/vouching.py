"""Tells each node which connections the job's other nodes are making to it."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Mapping, Sequence

from gpuferry.agent.distributed.coordinator.node_client import NodeClient
from gpuferry.agent.distributed.peers import VOUCHED_S
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.runtime.services.gates import Connection

_POLL_S = 0.05
_REPEAT_S = VOUCHED_S / 3


def keep_vouching(nodes: Sequence[NodeClient], addresses: Mapping[str, str]) -> None:
    """Pass on what the nodes report. `addresses` are by node, and grow as nodes join."""
    sent: dict[NodeClient, tuple[list[Connection], float]] = {}
    while True:
        time.sleep(_POLL_S)
        by_destination: dict[str, list[Connection]] = {}
        for node in nodes:
            is_fresh = time.monotonic() - node.reported_at < VOUCHED_S  # else a port may be reused
            for row in node.report.get("waiting", ()) if is_fresh else ():
                connection = Connection(*row)
                by_destination.setdefault(connection.destination, []).append(connection)
        for node in nodes:
            connections = by_destination.get(addresses.get(node.id, ""), [])
            earlier, sent_at = sent.get(node, ([], -math.inf))
            if connections != earlier or (connections and time.monotonic() - sent_at > _REPEAT_S):
                sent[node] = connections, time.monotonic()
                threads.in_background(_vouch, node, connections)


def _vouch(node: NodeClient, connections: Sequence[Connection]) -> None:
    with suppress(FerryError):
        node.call("vouch", connections=connections)
