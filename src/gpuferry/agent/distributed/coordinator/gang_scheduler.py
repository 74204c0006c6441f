"""Gang scheduling: taking enough nodes, with their GPUs, all at once.

No node holds a GPU while another waits for one, so two jobs cannot hold half each. A job that has
waited long joins the hosts' queues one at a time, in an order that all jobs share. So two jobs
cannot deadlock, each first in a queue that the other needs.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable, Mapping, NamedTuple, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.run.runner import NodeFault
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import HOST
from gpuferry.core.model.state import Outcome
from gpuferry.core.model.topology import EVALUATOR, STEP_FAILURE, place_tasks
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import duration_s

_PATIENCE_S = 600  # how long a job waits before it joins the hosts' queues
_SCHEDULER_START_S = 300
_LONGEST_POLL_S = 1
_FIRST_BACKOFF_S = duration_s("backoff", 30)  # before a node that could not join is tried again


class TooFewNodes(FerryError):
    """Too few nodes answer, and waiting longer would not help."""


class Gang(NamedTuple):
    workers: list[NodeClient]
    servers: list[NodeClient]
    leases: dict[str, Json]  # by node


def in_line_at(obstacles: Mapping[str, str | None]) -> set[str]:
    """Return the hosts to queue at: in name order, up to and including the first busy one."""
    chosen = set()
    for host in sorted(obstacles):
        chosen.add(host)
        if obstacles[host]:
            break
    return chosen


def failure_of(node: NodeClient) -> FerryError | None:
    if not (record := node.report.get("failure")):
        return None
    outcome = Outcome.from_json(record)
    reason = outcome.reason or "it failed"
    kind = NodeFault if outcome.may_retry else FerryError
    return kind(reason if node.host in reason else f"on {node.host}: {reason}", outcome.hint)


class GangScheduler:
    """Picks an attempt's nodes, and has all of them take their GPUs or none."""

    def __init__(
        self,
        job: Job,
        nodes: Sequence[NodeClient],
        pause: Callable[[float], None],
        on_waiting: Callable[[str], None],
    ) -> None:
        self._job = job
        self._topology = job.plan.topology
        self._nodes = nodes
        self._pause = pause
        self._on_waiting = on_waiting
        self._began = time.monotonic()
        self._in_line: set[str] = set()
        self._backoffs_s: dict[NodeClient, float] = {}
        self._barred_until: dict[NodeClient, float] = {}

    def ready_nodes(self, candidates: Sequence[NodeClient], *, needs_all: bool) -> list[NodeClient]:
        """Wait until each candidate is ready or has failed, and return those that are ready."""
        while not all(n.is_ready or failure_of(n) or self._is_given_up(n) for n in candidates):
            self._pause(_LONGEST_POLL_S)
        self._require(candidates, len(candidates) if needs_all else 0)
        return [node for node in candidates if node.is_ready]

    def survivors(self, candidates: Sequence[NodeClient]) -> int:
        """Count the nodes that answer, leaving out those that a scheduler has yet to start."""
        expected = (
            candidates if self._job.plan.scheduler == HOST else candidates[: self._topology.nodes]
        )
        while not all(n.report or n.trouble or self._is_given_up(n) for n in expected):
            self._pause(_LONGEST_POLL_S)
        return sum(bool(n.report) and not (n.trouble or failure_of(n)) for n in expected)

    def take_spare(self, present: Sequence[NodeClient]) -> tuple[NodeClient, Json] | None:
        """Return an unused node that could take its GPUs now, with its lease."""
        for node in self._nodes:
            is_barred = time.monotonic() < self._barred_until.get(node, 0)
            is_open = node not in present and node.is_ready and not is_barred
            if is_open and not node.endpoint.is_for_servers and (lease := _take(node)):
                return node, lease
        return None

    def back_off(self, node: NodeClient) -> None:
        """Release a node that could not join, and leave it alone for twice as long each time."""
        backoff_s = self._backoffs_s[node] = 2 * self._backoffs_s.get(node, 0) or _FIRST_BACKOFF_S
        self._barred_until[node] = time.monotonic() + backoff_s
        _release(node)

    def bad_hosts(self) -> str | None:
        """Return the hosts that do not answer or are broken, as `Outcome.lost_node` has them."""
        bad = (n.host for n in self._nodes if n.trouble or isinstance(failure_of(n), NodeFault))
        return ",".join(bad) or None

    def gather(self, candidates: Sequence[NodeClient], least: int, most: int) -> Gang:
        """Wait for `least` to `most` nodes, always with the first, which has the job's folder."""
        while True:
            if gang := self._try(candidates, least, most):
                threads.map_in_threads(_release, set(self._nodes) - {*gang.workers, *gang.servers})
                return gang
            # The pause is random, so that two jobs that collided do not collide again.
            self._pause(_LONGEST_POLL_S * (0.5 + os.urandom(1)[0] / 512))

    def _try(self, candidates: Sequence[NodeClient], least: int, most: int) -> Gang | None:
        servers = [node for node in self._nodes if node.endpoint.is_for_servers]
        self._require(servers, self._topology.server_nodes)
        self._require(candidates[:1], 1)
        present = self._require(candidates, least)
        servers = [node for node in servers if node.is_ready][: self._topology.server_nodes]
        ready = [node for node in present if node.is_ready]
        obstacles = dict(zip(ready, threads.map_in_threads(self._obstacle, ready)))
        available = [node for node in present if not obstacles.get(node)]
        if obstacles.get(candidates[0]):
            available = []
        if len(available) < least:
            self._wait_for(present[:least], obstacles)
            return None
        # A node that is still getting ready is waited for, rather than passed over for a spare.
        if (
            len(servers) < self._topology.server_nodes
            or not set(available[:least]) <= obstacles.keys()
        ):
            return None
        return self._take([n for n in available if n in obstacles][:most], servers)

    def _require(self, nodes: Sequence[NodeClient], least: int) -> list[NodeClient]:
        """Return the nodes that are not known to be absent. Raise if `least` is out of reach."""
        possible = [n for n in nodes if not (failure_of(n) or self._is_given_up(n))]
        if len(possible) >= least:
            return [node for node in possible if not node.trouble]
        for node in nodes:
            if failure := failure_of(node):
                raise failure
        absent = dict.fromkeys(
            f"{host_name()} cannot connect to {n.host} ({n.trouble})"
            if n.trouble
            else f"its scheduler did not start all of them (see the log in {self._job.path})"
            for n in nodes
            if n not in possible
        )
        raise TooFewNodes(f"it needs {count_of(least, 'node')}, and {'; '.join(absent)}")

    def _is_given_up(self, node: NodeClient) -> bool:
        waited_s = time.monotonic() - self._began
        if not node.endpoint.port:
            return waited_s > _SCHEDULER_START_S or (self._job.path / STEP_FAILURE).exists()
        is_first_attempt = self._job.task.last_attempt().number == 1
        return bool(node.trouble) and (is_first_attempt or waited_s > peers.silence_s(self._job))

    def _obstacle(self, node: NodeClient) -> str | None:
        try:
            obstacle: str | None = node.call("obstacle", in_line=_machine_of(node) in self._in_line)
        except NodeLost as loss:
            return loss.message
        return obstacle

    def _wait_for(
        self, needed: Sequence[NodeClient], obstacles: Mapping[NodeClient, str | None]
    ) -> None:
        if time.monotonic() - self._began > _PATIENCE_S:
            self._in_line = in_line_at(
                {_machine_of(n): obstacles.get(n, "not ready") for n in needed}
            )
        threads.map_in_threads(
            _release, [n for n in obstacles if _machine_of(n) not in self._in_line]
        )
        if reasons := [f"on {n.host}, {reason}" for n, reason in obstacles.items() if reason]:
            self._on_waiting("; ".join(reasons))

    def _take(self, workers: list[NodeClient], servers: list[NodeClient]) -> Gang | None:
        tasks = place_tasks(self._topology, [n.id for n in workers], [n.id for n in servers])
        with_evaluator = {task.node for task in tasks if task.role == EVALUATOR}
        leases = threads.map_in_threads(lambda n: _take(n, n.id in with_evaluator), workers)
        if all(leases):
            return Gang(
                workers, servers, {n.id: lease for n, lease in zip(workers, leases) if lease}
            )
        threads.map_in_threads(_release, workers)
        return None


def _take(node: NodeClient, with_one_more: bool = False) -> Json | None:
    try:
        lease: Json | None = node.call("take", with_one_more=with_one_more)
    except NodeLost:
        return None
    return lease


def _release(node: NodeClient) -> None:
    if node.is_ready:
        with suppress(NodeLost):  # a node that is cut off frees its GPUs by itself
            node.call("give_back")


def _machine_of(node: NodeClient) -> str:
    """Return a name for the node's machine that all users share, unlike their ssh aliases."""
    return str(node.report.get("machine", node.host))
