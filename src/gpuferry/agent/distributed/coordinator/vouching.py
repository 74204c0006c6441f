"""Tells each node which connections the job's other nodes are making to it."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Sequence

from gpuferry.agent.distributed.coordinator.node_client import NodeClient
from gpuferry.agent.distributed.peers import VOUCHED_S
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.runtime.services.gates import Connection

_POLL_S = 0.05
_REPEAT_S = VOUCHED_S / 3


def keep_vouching(nodes: Sequence[NodeClient]) -> None:
    """Pass each waiting connection that a node reports to the node that has its destination."""
    sent: dict[NodeClient, tuple[list[Connection], float]] = {}
    while True:
        time.sleep(_POLL_S)
        by_destination: dict[str, list[Connection]] = {}
        for node in nodes:
            # The ports in an older report may have been reused.
            is_fresh = time.monotonic() - node.reported_at < VOUCHED_S
            for row in node.report.get("waiting", ()) if is_fresh else ():
                connection = Connection(*row)
                # A connection to the node's own address is local, and is not passed on: other
                # machines may have the same address, such as docker0's.
                is_local = connection.destination in node.report.get("interfaces", ())
                if not (is_local or connection.destination.startswith("127.")):
                    by_destination.setdefault(connection.destination, []).append(connection)
        for node in nodes:
            connections = [
                connection
                for address in node.report.get("interfaces", ())
                for connection in by_destination.get(address, ())
            ]
            earlier, sent_at = sent.get(node, ([], -math.inf))
            if connections != earlier or (connections and time.monotonic() - sent_at > _REPEAT_S):
                sent[node] = connections, time.monotonic()
                threads.in_background(_vouch, node, connections)


def _vouch(node: NodeClient, connections: Sequence[Connection]) -> None:
    with suppress(FerryError):
        node.call("vouch", connections=connections)
