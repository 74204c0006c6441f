"""Getting enough nodes, with their GPUs, all at once.

No node holds a GPU while another waits for one, so two jobs cannot hold half each. A job that has
waited long gets in line, but at one host after another, in an order that all jobs share: so no two
can be first in line where the other has to be.
"""

from __future__ import annotations

import os
import time
from typing import Callable, Mapping, NamedTuple, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import HOST
from gpuferry.core.model.state import Outcome
from gpuferry.core.model.topology import EVALUATOR, STEP_FAILURE, Topology, cast
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json

_PATIENCE_S = 600  # before it gets in line
_SCHEDULER_START_S = 300
_LONGEST_POLL_S = 1


class TooFewNodes(FerryError):
    """Waiting longer would not bring them."""


class Crew(NamedTuple):
    workers: list[NodeClient]
    servers: list[NodeClient]
    leases: dict[str, Json]  # by node

    @property
    def everyone(self) -> list[NodeClient]:
        return [*self.workers, *self.servers]


def in_line_at(obstacles: Mapping[str, str | None]) -> set[str]:
    """Of hosts by their lasting names: those that are free, in order, and the first that is not."""
    chosen = set()
    for host in sorted(obstacles):
        chosen.add(host)
        if obstacles[host]:
            break
    return chosen


def failure_of(member: NodeClient) -> FerryError | None:
    if not (record := member.report.get("failure")):
        return None
    outcome = Outcome.from_json(record)
    reason = outcome.reason or "it failed"
    return FerryError(
        reason if member.host in reason else f"on {member.host}: {reason}", outcome.hint
    )


class GangScheduler:
    def __init__(
        self,
        job: Job,
        members: Sequence[NodeClient],
        pause: Callable[[float], None],
        on_waiting: Callable[[str], None],
    ) -> None:
        self._job = job
        self._shape: Topology = job.plan.topology
        self._members = members
        self._pause = pause
        self._on_waiting = on_waiting
        self._began = time.monotonic()
        self._in_line: set[str] = set()
        self._passed_over: list[NodeClient] = []

    def attendance(self, candidates: Sequence[NodeClient], *, needs_all: bool) -> list[NodeClient]:
        """Those that are ready, once that is known of every one."""
        while not all(m.is_ready or failure_of(m) or self._is_given_up(m) for m in candidates):
            self._pause(_LONGEST_POLL_S)
        self._require(candidates, len(candidates) * needs_all)
        return [member for member in candidates if member.is_ready]

    def survivors(self, candidates: Sequence[NodeClient]) -> int:
        """How many answer, of those that a scheduler is not still to start."""
        expected = (
            candidates if self._job.plan.scheduler == HOST else candidates[: self._shape.nodes]
        )
        while not all(m.report or m.trouble or self._is_given_up(m) for m in expected):
            self._pause(_LONGEST_POLL_S)
        return sum(bool(m.report) and not (m.trouble or failure_of(m)) for m in expected)

    def one_more(self, present: Sequence[NodeClient]) -> tuple[NodeClient, Json] | None:
        """A node that has just taken its GPUs."""
        for member in self._members:
            is_open = member not in (*present, *self._passed_over) and member.is_ready
            if is_open and not member.endpoint.is_for_servers and (lease := _take(member)):
                return member, lease
        return None

    def pass_over(self, member: NodeClient) -> None:
        self._passed_over.append(member)
        _let_go(member)

    def gather(self, candidates: Sequence[NodeClient], least: int, most: int) -> Crew:
        """The preferred first. The job cannot do without the very first, which has its folder."""
        while True:
            if crew := self._try(candidates, least, most):
                threads.side_by_side(_let_go, set(self._members) - set(crew.everyone))
                return crew
            # At random, or two jobs that got in each other's way would do so again.
            self._pause(_LONGEST_POLL_S * (0.5 + os.urandom(1)[0] / 512))

    def _try(self, candidates: Sequence[NodeClient], least: int, most: int) -> Crew | None:
        servers = [member for member in self._members if member.endpoint.is_for_servers]
        self._require(servers, self._shape.server_nodes)
        self._require(candidates[:1], 1)
        present = self._require(candidates, least)
        servers = [member for member in servers if member.is_ready][: self._shape.server_nodes]
        ready = [member for member in present if member.is_ready]
        obstacles = dict(zip(ready, threads.side_by_side(self._obstacle, ready)))
        hopeful = [member for member in present if not obstacles.get(member)]
        if candidates[0] in obstacles and obstacles[candidates[0]]:
            hopeful = []
        if len(hopeful) < least:
            self._wait_for(present[:least], obstacles)
            return None
        # One that is still getting ready is waited for, rather than passed over for a spare.
        if len(servers) < self._shape.server_nodes or not set(hopeful[:least]) <= obstacles.keys():
            return None
        return self._take([m for m in hopeful if m in obstacles][:most], servers)

    def _require(self, members: Sequence[NodeClient], least: int) -> list[NodeClient]:
        """Those that are connected, or have not been missed yet."""
        possible = [m for m in members if not (failure_of(m) or self._is_given_up(m))]
        if len(possible) >= least:
            return [member for member in possible if not member.trouble]
        for member in members:
            if failure := failure_of(member):
                raise failure
        absent = dict.fromkeys(
            f"{host_name()} cannot connect to {m.host} ({m.trouble})"
            if m.trouble
            else f"its scheduler did not start all of them (see the log in {self._job.path})"
            for m in members
            if m not in possible
        )
        raise TooFewNodes(f"it needs {count_of(least, 'node')}, and {'; '.join(absent)}")

    def _is_given_up(self, member: NodeClient) -> bool:
        waited_s = time.monotonic() - self._began
        if not member.endpoint.port:
            return waited_s > _SCHEDULER_START_S or (self._job.path / STEP_FAILURE).exists()
        is_first_attempt = self._job.task.last_attempt().number == 1
        return bool(member.trouble) and (is_first_attempt or waited_s > peers.silence_s(self._job))

    def _obstacle(self, member: NodeClient) -> str | None:
        try:
            obstacle: str | None = member.call("obstacle", in_line=_key(member) in self._in_line)
        except NodeLost as loss:
            return loss.message
        return obstacle

    def _wait_for(
        self, needed: Sequence[NodeClient], obstacles: Mapping[NodeClient, str | None]
    ) -> None:
        if time.monotonic() - self._began > _PATIENCE_S:
            self._in_line = in_line_at({_key(m): obstacles.get(m, "not ready") for m in needed})
        threads.side_by_side(_let_go, [m for m in obstacles if _key(m) not in self._in_line])
        if reasons := [f"on {m.host}, {reason}" for m, reason in obstacles.items() if reason]:
            self._on_waiting("; ".join(reasons))

    def _take(self, workers: list[NodeClient], servers: list[NodeClient]) -> Crew | None:
        seats = cast(self._shape, [m.id for m in workers], [m.id for m in servers])
        with_evaluator = {seat.node for seat in seats if seat.role == EVALUATOR}
        leases = threads.side_by_side(lambda m: _take(m, m.id in with_evaluator), workers)
        if all(leases):
            return Crew(
                workers, servers, {m.id: lease for m, lease in zip(workers, leases) if lease}
            )
        threads.side_by_side(_let_go, workers)
        return None


def _take(member: NodeClient, with_one_more: bool = False) -> Json | None:
    try:
        lease: Json | None = member.call("take", with_one_more=with_one_more)
    except NodeLost:
        return None
    return lease


def _let_go(member: NodeClient) -> None:
    if member.is_ready:
        try:
            member.call("give_back")
        except NodeLost:  # it does so by itself
            return


def _key(member: NodeClient) -> str:
    """Users call a host by different names."""
    return str(member.report.get("machine", member.host))
