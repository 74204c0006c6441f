"""A pod's port for what files cannot carry: keys, connections and shells. It takes a key."""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import Callable

from gpuferry.agent.distributed import network, peers
from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.schedulers.kubernetes.pod_lease import LeaseHolder
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import kubernetes
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.rpc.protocol import Channel, Connection
from gpuferry.core.system import threads
from gpuferry.core.system.records import Json

_SILENCE_S = 30

Answer = Callable[[Connection, Channel, str, Json], None]


class PodServer:
    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._port = network.reserve(os.environ[kubernetes.POD_ADDRESS], {})
        self.address = self._port.listener.getsockname()

    def open(self, new_answerer: Callable[[], Answer]) -> None:
        threads.in_background(
            peers.keep_accepting, self._port.listener, partial(self._admit, new_answerer)
        )

    def _admit(self, new_answerer: Callable[[], Answer], line: socket.socket) -> None:
        if not peers.greet(line, self._key, os.environ[kubernetes.POD_NAME]):
            line.close()
            return
        peer, answer_call = peers.Peer(line, _SILENCE_S), new_answerer()

        def answer(channel: Channel, name: str, arguments: Json) -> None:
            threads.in_background(answer_call, peer.connection, channel, name, arguments)

        peer.serve(answer)


def knock(group: Job, tenant: LeaseHolder) -> peers.Peer:
    address, port = tenant.door
    endpoint = Endpoint(tenant.pod, tenant.pod, [address], port)
    return peers.dial(endpoint, folder.key_of(group).encode(), _SILENCE_S)
