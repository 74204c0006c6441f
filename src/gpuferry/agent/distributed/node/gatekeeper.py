"""Admits the job's own connections through the gates of a node's tasks.

The kernel lists each connection that waits for an answer, with its owner. A node admits those of
its own user, and reports them so that the coordinator can pass them to the node that they lead to.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, Sequence

from gpuferry.agent.distributed.node.tasks import Tasks
from gpuferry.agent.distributed.peers import VOUCHED_S
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.runtime.services import gates, tcp_table
from gpuferry.runtime.services.gates import Connection

_POLL_S = 0.1
_SHARE_OF_A_CORE = 0.1  # the most that polling may use, on a host with many sockets


class Gatekeeper:
    def __init__(self, tasks: Tasks, on_waiting: Callable[[Sequence[Connection]], None]) -> None:
        self._tasks = tasks
        self._on_waiting = on_waiting
        self._waiting: set[Connection] = set()
        self._vouched: set[Connection] = set()
        self._vouched_at = 0.0
        self._admitted: dict[int, set[Connection]] = {}  # by the gate's inode
        self._has_news = threading.Event()

    def vouch_for(self, connections: Iterable[Connection]) -> None:
        """Admit these connections from other nodes, in place of those that were named before."""
        self._vouched_at, self._vouched = time.monotonic(), set(connections)
        self._has_news.set()

    def run(self) -> None:
        looked_at = None
        while True:
            began = time.thread_time()
            with suppress(OSError, FerryError):  # the next round makes up for it
                syns = _syns_sent()
                is_busy = self._waiting or self._vouched or any(self._admitted.values())
                if is_busy or syns != looked_at:
                    self._look()
                    looked_at = syns
            self._has_news.wait(max(_POLL_S, (time.thread_time() - began) / _SHARE_OF_A_CORE))
            self._has_news.clear()

    def _look(self) -> None:
        own = [each for each in tcp_table.sockets() if each.uid == os.geteuid()]
        waiting = {
            Connection(each.local[0], each.remote[0], each.local[1], each.remote[1])
            for each in own
            if each.state == tcp_table.CONNECTING
        }
        if waiting or self._waiting:
            self._waiting = waiting
            self._on_waiting(sorted(waiting))
        if time.monotonic() - self._vouched_at > VOUCHED_S:
            self._vouched = set()
        names, admitted = self._names_of_gates(), {}
        for gate in (each for each in own if f"gate-{each.inode}" in names):
            port = gate.local[1]
            admitted[gate.inode] = {each for each in waiting | self._vouched if each.port == port}
            if admitted[gate.inode] != self._admitted.get(gate.inode):
                gates.admit(port, admitted[gate.inode])
        self._admitted = admitted

    def _names_of_gates(self) -> set[str]:
        attempts = (task.task.last_attempt() for task in self._tasks.active().values())
        return {name for attempt in attempts for name in files.names_in(attempt.path)}


def _syns_sent() -> list[str]:
    """Return the counts of first and repeated SYNs, which cost far less to read than the table."""
    counters: dict[str, str] = {}
    for file in ("snmp", "netstat"):
        rows = [line.split() for line in Path("/proc/net", file).read_text().splitlines()]
        for names, values in zip(rows[::2], rows[1::2]):
            counters.update(zip(names, values))
    return [counters.get(name, "") for name in ("ActiveOpens", "TCPSynRetrans")]
