"""The coordinator's connection to one node."""

from __future__ import annotations

import math
import threading
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator.merged_log import MergedLog
from gpuferry.agent.distributed.peers import Peer
from gpuferry.agent.store import logs
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records, threads
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json

_RESTART_S = 5  # how long a node's killed supervisor gets to come back
_REDIAL_S = 0.25
_NOTES_BYTES = 64 * 1024


class NodeLost(FerryError):
    def __init__(self, node: NodeClient) -> None:
        super().__init__(f"the node {node.host} was lost: {node.trouble or 'it hung up'}")
        self.node = node


def locate(job: Job, endpoint: Endpoint) -> Endpoint | None:
    """Return the node's endpoint, or None until its scheduler has started it."""
    if endpoint.port:
        return endpoint
    record = records.read(job.root.jobs / endpoint.node / "0" / "endpoint.json")
    found = records.from_json(Endpoint, record) if record else None
    return found and found._replace(is_for_servers=endpoint.is_for_servers)


class NodeClient:
    """Makes calls on a node. A thread reconnects to it, and takes in its reports and logs."""

    def __init__(
        self,
        job: Job,
        endpoint: Endpoint,
        attempt: int,
        log: MergedLog,
        on_news: Callable[[], None],
    ) -> None:
        self.endpoint = endpoint
        self.id = endpoint.node
        self.report: Json = {}  # the node's latest report, which is kept while reconnecting
        self.reported_at = -math.inf
        self.trouble: str | None = None  # why it counts as absent
        self.is_lost = False  # it was connected in this attempt, and whatever ran there is gone
        self.clock_ahead_s = -math.inf  # estimated from the report with the least delay
        self._job = job
        self._secret = peers.secret_of(job)
        self._attempt = attempt
        self._log = log
        self._on_news = on_news
        self._offsets: dict[str, dict[str, int]] = {}
        self._peer: Peer | None = None
        self._settled = threading.Event()  # set once the node is connected or counts as absent
        threads.in_background(self._stay_connected)

    @property
    def host(self) -> str:
        return self.endpoint.host or "a node that has not started"

    @property
    def is_ready(self) -> bool:
        return bool(self.report.get("is_ready") and not self.trouble)

    def call(self, operation: str, **arguments: Any) -> Any:
        """Make a call, and retry once if the link breaks, since a killed node is soon restarted."""
        with suppress(NodeLost), self.open(operation, **arguments) as channel:
            return channel.result()
        with self.open(operation, **arguments) as channel:
            return channel.result()

    @contextmanager
    def open(self, operation: str, **arguments: Any) -> Iterator[Channel]:
        self._settled.wait()
        if not (peer := self._peer):
            raise NodeLost(self)
        try:
            with peer.connection.open(operation, **arguments) as channel:
                yield channel
        except LinkLost:
            time.sleep(_REDIAL_S)  # let the connecting thread find out why the link broke
            raise NodeLost(self) from None

    def _stay_connected(self) -> None:
        silence_s = peers.silence_s(self._job)
        while not (endpoint := locate(self._job, self.endpoint)):
            time.sleep(0.02 if time.time() - self._job.plan.submitted < 60 else _REDIAL_S)
        self.endpoint, tried_since = endpoint, time.monotonic()
        while not self.is_lost:
            try:
                peer = peers.dial(endpoint, self._secret, silence_s)
                problem = self._until_it_breaks(peer)
            except LinkLost as error:
                problem = error.message
            else:
                if self._peer:  # the node had reported, so perhaps only this connection failed
                    self._settled.clear()
                    self._peer, tried_since = None, time.monotonic()
                if peer.fell_silent:
                    self._give_up(f"it was silent for {format_duration(silence_s)}")
            if time.monotonic() - tried_since > _RESTART_S:
                self._give_up(problem)
            time.sleep(_REDIAL_S)

    def _until_it_breaks(self, peer: Peer) -> str:
        try:
            self._listen_to(peer)
        except (FerryError, OSError) as error:
            return str(error)
        finally:
            peer.hang_up()
        return "it hung up"

    def _give_up(self, why: str) -> None:
        """Mark the node absent. It is lost for good only if it had tasks in this attempt."""
        self.trouble, self.is_lost = why, bool(self.report.get("tasks"))
        if self.is_lost:
            self._log.note_once(
                f"warning: the last lines from {self.host} may be missing from the log"
            )
        self._settled.set()
        self._on_news()

    def _listen_to(self, peer: Peer) -> None:
        with peer.connection.open("watch", attempt=self._attempt, offsets=self._offsets) as channel:
            for item in channel.messages():
                if "end" in item:
                    self._take_log(item, next(channel.chunks()))
                    continue
                self.clock_ahead_s = max(self.clock_ahead_s, item["now"] - time.time())
                if item["note"] and item["note"] != self.report.get("note"):
                    self._log_note(item["note"])
                if any(task.get("has_gap") for task in item["tasks"].values()):
                    self._log.mark_gap()
                self.report, self.trouble, self._peer = item, None, peer
                self.reported_at = time.monotonic()
                self._settled.set()
                self._on_news()

    def _log_note(self, note: str) -> None:
        """Log a node's note, unless an earlier attempt has: a restarted node repeats it."""
        earlier = map(self._job.task.attempt, range(1, self._attempt))
        if not any(note in logs.tail(attempt, "notes", _NOTES_BYTES) for attempt in earlier):
            self._log.note_once(note)

    def _take_log(self, origin: Json, data: bytes) -> None:
        self._log.write(origin["task"], origin["name"], data)
        place = self._offsets.setdefault(f"{origin['task']}/{origin['attempt']}", {})
        place[origin["name"]] = origin["end"]
