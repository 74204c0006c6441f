"""A pod's port for what files cannot carry: keys, connections and shells. It takes a key."""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import Callable

from gpuferry.agent import threads
from gpuferry.agent.distributed import network, peers
from gpuferry.agent.distributed.shape import Endpoint
from gpuferry.agent.jobs import Job
from gpuferry.agent.kubernetes import ticket
from gpuferry.agent.kubernetes.tenancy import Tenant
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root

_SILENCE_S = 30


class Door:
    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._port = network.reserve(os.environ[ticket.POD_ADDRESS], {})
        self.address = self._port.listener.getsockname()

    def open(self, root: Root, launcher: Launcher, flush: Callable[[], None]) -> None:
        threads.in_background(
            peers.keep_accepting, self._port.listener, partial(self._admit, root, launcher, flush)
        )

    def _admit(
        self, root: Root, launcher: Launcher, flush: Callable[[], None], line: socket.socket
    ) -> None:
        if not peers.greet(line, self._key, os.environ[ticket.POD_NAME]):
            line.close()
            return
        from gpuferry.agent.server import Operations

        class InPod(Operations):
            def on_flush(self, _: Channel) -> None:
                flush()

        peer, operations = peers.Peer(line, _SILENCE_S), InPod(root, launcher, is_beside_job=True)

        def answer(channel: Channel, name: str, arguments: Json) -> None:
            threads.in_background(operations.answer, peer.connection, channel, name, arguments)

        peer.serve(answer)


def knock(group: Job, tenant: Tenant) -> peers.Peer:
    address, port = tenant.door
    endpoint = Endpoint(tenant.pod, tenant.pod, [address], port)
    return peers.dial(endpoint, ticket.key_of(group).encode(), _SILENCE_S)
