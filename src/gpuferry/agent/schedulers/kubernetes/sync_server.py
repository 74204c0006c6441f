"""In the holder: answering a pod that shares no volume, and keeping a copy of its folder.

These calls can cross releases, so their names and arguments never change.
"""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.schedulers.kubernetes import copying, folder, retention, turns
from gpuferry.agent.schedulers.kubernetes.pod_lease import PodLease
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.supplying import StoreSupplier
from gpuferry.core.model.state import INTERRUPT
from gpuferry.core.model.tree import LINK, Tree, is_under
from gpuferry.core.rpc import supply
from gpuferry.core.rpc.dispatch import Dispatcher, methods_of
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_TICK_S = 0.15


def receive(root: str, job_id: str) -> None:
    """Serve one pod, whose connection is standard input."""
    group, sock = Job.open(Root(Path(root)), job_id), socket.socket(fileno=0)
    if peers.authenticate(sock, folder.key_of(group).encode(), job_id):
        dispatcher = Dispatcher(methods_of(SyncServer(group)), "the holder pod")
        peers.Peer(sock, peers.silence_s(group)).serve(dispatcher)
        dispatcher.wait()  # so that a round that has arrived takes effect whole


class SyncServer:
    """Answers one pod. A job's pod calls `enter` first, and a trigger only `await_turn`."""

    def __init__(self, group: Job) -> None:
        self._group = group
        self._root = group.root

    def on_await_turn(self, channel: Channel, notify_url: str | None) -> bool:
        def sleep(seconds: float) -> None:
            turns.conclude_earlier_sweeps(self._group)
            channel.sleep(seconds)

        return turns.await_turn(self._group, sleep, notify_url)

    def on_enter(self, channel: Channel, index: int, pod: str, address: list[Any]) -> Json:
        # The Job may have been unsuspended by hand before its turn.
        self.on_await_turn(channel, None)
        self._pod_lease = PodLease(self._group, index)
        self._pod_lease.enter(pod, address, channel.sleep)
        self._jobs = folder.jobs_in_pod(self._group, index)
        self._served = folder.served_by(self._group, index)
        return {
            "jobs": [job.id for job in self._jobs],
            "lease_state": self._pod_lease.lease_state(),
        }

    def on_watch(self, channel: Channel) -> None:
        """Send the lease's state, any request and the other nodes' addresses, after each change."""
        sent = None
        while True:
            news: Json = {
                "lease_state": self._pod_lease.lease_state(),
                "request": None,
                "endpoints": {},
            }
            if self._served.id == self._jobs[-1].id:
                news.update(request=self._take_request(), endpoints=self._other_endpoints())
            if news != sent:
                channel.send(sent := news)
            channel.sleep(_TICK_S)

    def on_inherit(self, channel: Channel) -> None:
        copying.send(channel, self._root.path, folder.inheritance_of(self._jobs), {})
        copying.conclude(channel)

    def on_supply(self, channel: Channel) -> None:
        supplier = StoreSupplier(self._root)
        for request in channel.messages():
            supply.answer(channel, supplier, request, lambda _: None)

    def on_copies(self, _: Channel) -> Tree:
        return {**folder.records_of(self._jobs), **folder.work_of(self._jobs)}

    def on_may_put(self, _: Channel) -> bool:
        return not self._pod_lease.has_left()

    def on_put(self, channel: Channel) -> None:
        copying.receive(channel, self._root.path, self._check)

    def on_leave(self, _: Channel, is_cut_short: bool) -> None:
        if retention.has_own_claim():  # sync to disk, since the pod's copy is about to go
            for path, entry in self.on_copies(_).items():
                if entry.kind != LINK:
                    with suppress(FileNotFoundError):
                        files.sync(self._root.path / path)
        self._pod_lease.leave(is_cut_short=is_cut_short)

    def _check(self, paths: Sequence[str]) -> None:
        own = ["sightings", *(folder.path_in_root(job, job.path) for job in self._jobs)]
        if self._pod_lease.has_left() or not all(is_under(path, own) for path in paths):
            raise FerryError("the job is no longer this pod's")

    def _take_request(self) -> str | None:
        """Return the job's request. An interrupt is passed on once, so that another can follow."""
        request = self._served.stop_requests.strongest()
        if request == INTERRUPT and self._served.task.last_attempt().start():
            self._served.stop_requests.drop(INTERRUPT)
        return request

    def _other_endpoints(self) -> Json:
        others = self._group.plan.shape.endpoints[1:] if self._group.plan.shape else ()
        return {
            other.node: records.read(self._root.jobs / other.node / "0" / "endpoint.json")
            if PodLease(self._group, index).present()
            else None
            for index, other in enumerate(others, 1)
        }
