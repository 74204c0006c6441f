"""The port on which a job's pod answers the holder, for keyboard input, connections and shells.

These calls, `flush` among them, cross releases, so their names and arguments never change.
"""

from __future__ import annotations

import os

from gpuferry.agent.distributed import network, peers
from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.schedulers.kubernetes.pod_lease import PodRecord
from gpuferry.agent.schedulers.kubernetes.storage import JobStorage
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model import kubernetes
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.rpc.dispatch import Dispatcher, methods_of
from gpuferry.core.rpc.protocol import Channel

_SILENCE_S = 30


class PodServer:
    """Answers whoever proves that they know the job's key."""

    def __init__(self, root: Root, key: str, storage: JobStorage) -> None:
        self._root = root
        self._key = key.encode()
        self._storage = storage
        self._port = network.reserve(os.environ[kubernetes.POD_ADDRESS], {})
        self.address = self._port.listener.getsockname()

    def start(self) -> None:
        pod = os.environ[kubernetes.POD_NAME]
        peers.accept_calls(self._port.listener, self._key, pod, _SILENCE_S, self._serve)

    def on_flush(self, _: Channel) -> None:
        self._storage.flush()

    def _serve(self, holder: peers.Peer) -> None:
        from gpuferry.agent.schedulers.attach import AttachCalls

        holder.serve(Dispatcher(methods_of(self, AttachCalls(self._root))))


def connect(group: Job, record: PodRecord) -> peers.Peer:
    address, port = record.address
    endpoint = Endpoint(record.pod, record.pod, [address], port)
    return peers.dial(endpoint, folder.key_of(group).encode(), _SILENCE_S)
