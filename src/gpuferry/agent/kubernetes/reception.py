"""In the holder: the calls of one pod that shares no volume. Each runs in a thread of its own."""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, Callable, Sequence

from gpuferry.agent import files, records
from gpuferry.agent.distributed import peers
from gpuferry.agent.errors import FerryError, from_host_failure
from gpuferry.agent.jobs import INTERRUPT, Job
from gpuferry.agent.kubernetes import contents, copying, retention, ticket
from gpuferry.agent.kubernetes.tenancy import Tenancy
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.store import Store
from gpuferry.agent.tree import LINK, Tree, is_under

_TICK_S = 0.15


def receive(root: str, job_id: str) -> None:
    """The pod's connection is standard input."""
    group, line = Job(Root(Path(root)), job_id), socket.socket(fileno=0)
    if peers.greet(line, ticket.key_of(group).encode(), job_id):
        peer, reception = peers.Peer(line, peers.silence_s(group)), _Reception(group)
        # The process waits for these, so that a round that has arrived takes effect whole.
        peer.serve(lambda *call: Thread(target=reception.answer, args=(peer, *call)).start())


class _Reception:
    """Each `on_NAME` method is the call NAME. `enter` comes first."""

    def __init__(self, group: Job) -> None:
        self._group = group
        self._root = group.root

    def answer(self, peer: peers.Peer, channel: Channel, name: str, arguments: Json) -> None:
        try:
            operation: Callable[..., Any] = getattr(self, f"on_{name}")
            channel.end(operation(channel, **arguments))
        except Exception as error:
            channel.abort(from_host_failure(error, "the holder pod"))
        finally:
            peer.connection.forget(channel)

    def on_enter(self, channel: Channel, index: int, pod: str, door: list[Any]) -> Json:
        self._tenancy = Tenancy(self._group, index)
        self._tenancy.enter(pod, door, channel.sleep)
        self._jobs = [Job(self._root, name) for name in ticket.charges_of(self._group, index)]
        self._served = ticket.served_by(self._group, index)
        return {"jobs": [job.id for job in self._jobs], "standing": self._tenancy.standing()}

    def on_watch(self, channel: Channel) -> None:
        """What the pod has to know, after each change."""
        sent = None
        while True:
            news: Json = {"standing": self._tenancy.standing(), "request": None, "endpoints": {}}
            if self._served.id == self._jobs[-1].id:
                news.update(request=self._take_request(), endpoints=self._other_endpoints())
            if news != sent:
                channel.send(sent := news)
            channel.sleep(_TICK_S)

    def on_inherit(self, channel: Channel) -> None:
        copying.send(channel, self._root.path, contents.inheritance_of(self._jobs), {})
        copying.conclude(channel)

    def on_blobs(self, channel: Channel, digests: list[str]) -> None:
        store = Store(self._root)
        for digest in digests:
            channel.send({"digest": digest, "offset": 0})
            for chunk in files.read_chunks(store.path(digest)):
                channel.send_bytes(chunk)
            channel.send({})

    def on_copies(self, _: Channel) -> Tree:
        return {**contents.records_of(self._jobs), **contents.work_of(self._jobs)}

    def on_may_put(self, _: Channel) -> bool:
        return not self._tenancy.has_left()

    def on_put(self, channel: Channel) -> None:
        copying.receive(channel, self._root.path, self._check)

    def on_leave(self, _: Channel, is_cut_short: bool) -> None:
        if retention.has_own_claim():  # the pod's own copy is about to go
            for path, entry in self.on_copies(_).items():
                if entry.kind != LINK:
                    with suppress(FileNotFoundError):
                        files.sync(self._root.path / path)
        self._tenancy.leave(is_cut_short=is_cut_short)

    def _check(self, paths: Sequence[str]) -> None:
        own = ["sightings", *(contents.name_of(job, job.path) for job in self._jobs)]
        if self._tenancy.has_left() or not all(is_under(path, own) for path in paths):
            raise FerryError("the job is no longer this pod's")

    def _take_request(self) -> str | None:
        """An interrupt is passed on once, so that another can follow."""
        request = self._served.firmest_request()
        if request == INTERRUPT and self._served.task.last_attempt().start():
            (self._served.path / f"request-{INTERRUPT}").unlink(missing_ok=True)
        return request

    def _other_endpoints(self) -> Json:
        others = self._group.plan.shape.endpoints[1:] if self._group.plan.shape else ()
        return {
            other.node: records.read(self._root.jobs / other.node / "0" / "endpoint.json")
            if Tenancy(self._group, index).present()
            else None
            for index, other in enumerate(others, 1)
        }
