"""The tasks of one attempt, across their nodes: starting them together, and reaching each."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

from gpuferry.agent.distributed import probing
from gpuferry.agent.distributed.cluster_spec import Cluster, ClusterSpec
from gpuferry.agent.distributed.coordinator.locality import Share
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.distributed.data import mirror
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.samples import Sample
from gpuferry.core.model.state import KILL, State, Status
from gpuferry.core.model.topology import SERVER, TaskId, Topology, gpus_of
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_MOST_NAMED = 16
_NO_GPUS: Json = {"gpus": [], "for_workers": 0}


class TaskFailed(Exception):
    def __init__(self, seat: TaskId) -> None:
        self.seat = seat


class TaskGroup:
    def __init__(
        self, job: Job, attempt: int, members: Sequence[NodeClient], pause: Callable[[float], None]
    ) -> None:
        self.seats: list[TaskId] = []  # the chief's first
        self.restarts: dict[TaskId, int] = {}
        self.shares: dict[str, Share] = {}  # by node
        self._job = job
        self._shape: Topology = job.plan.topology
        self._attempt = attempt
        self._members = {member.id: member for member in members}
        self._pause = pause
        self._leases: dict[str, Json] = {}
        self._addresses: dict[str, str] = {}
        self._ports: dict[TaskId, int] = {}
        self._runs: dict[TaskId, int] = {}

    @property
    def nodes(self) -> list[NodeClient]:
        return self._nodes_of(self.seats)

    def member(self, seat: TaskId) -> NodeClient:
        return self._members[seat.node]

    def with_role(self, *roles: str) -> list[TaskId]:
        return [seat for seat in self.seats if seat.role in roles]

    def report(self, seat: TaskId) -> Json:
        """Nothing until its node has told of the present run."""
        report: Json = self.member(seat).report.get("tasks", {}).get(seat.name, {})
        return report if report.get("run") == self._runs.get(seat) else {}

    def status(self, seat: TaskId) -> Status:
        status = Status.from_json(self.report(seat))
        is_gone = self.member(seat).is_lost or seat not in self._runs
        return Status(State.LOST) if status.is_active and is_gone else status

    def sample(self) -> Sample:
        running = (self.report(seat) for seat in self.seats if self.status(seat).is_active)
        return Sample.of_all([Sample(*report.get("sample", ())) for report in running])

    def gpus(self, seat: TaskId) -> list[Json]:
        return gpus_of(seat, self._shape, **self._leases.get(seat.node, _NO_GPUS))

    def connect(self, seats: Sequence[TaskId], leases: Mapping[str, Json]) -> None:
        """Give them ports, and prove the way between their nodes and every other."""
        newcomers = self._nodes_of(seats)

        def open_ports(member: NodeClient) -> None:
            own = [seat for seat in seats if seat.node == member.id]
            self._ports.update(zip(own, member.call("open_ports", count=len(own))))

        threads.side_by_side(open_ports, newcomers)
        try:
            self._addresses.update(self._find_addresses(newcomers, seats, is_patient=False))
        except NodeLost:
            raise
        except FerryError:  # an address that all reach may only have been slow
            self._addresses.update(self._find_addresses(newcomers, seats, is_patient=True))
        self._leases.update(leases)
        self.seats += seats

    def start(self, seats: Sequence[TaskId]) -> None:
        """None runs the script before all are ready to."""
        threads.side_by_side(self._prepare, seats)
        while unready := [seat for seat in seats if self.status(seat).state != State.QUEUED]:
            for seat in unready:
                if not self.status(seat).is_active:
                    raise TaskFailed(seat)
            self._pause(1)
        borrowers = [seat for seat in seats if not self.works_with_chief(seat)]
        listing = mirror.listing(self._job) if borrowers else {}
        if listing or self._attempt > 1:
            threads.side_by_side(lambda seat: self.mirror(seat, listing, is_idle=True), borrowers)
        self.wire(seats)

    def admit(self, seats: Sequence[TaskId], lease: Json) -> None:
        """Workers of one more node. The chief hears of them once they have started."""
        self.connect(seats, {seats[0].node: lease})
        try:
            self.start(seats)
        except (FerryError, TaskFailed) as failure:
            self.ask(seats, KILL)
            self.seats = [seat for seat in self.seats if seat not in seats]
            if isinstance(failure, TaskFailed):
                raise FerryError(self.status(failure.seat).reason or "its worker failed") from None
            raise
        self.wire(self.seats[:1])

    def restart(self, seat: TaskId) -> None:
        self.restarts[seat] = self.restarts.get(seat, 0) + 1
        self.start([seat])

    def wire(self, seats: Sequence[TaskId]) -> None:
        cluster: Cluster = {}
        for seat in self.seats:
            address = f"{self._addresses[seat.node]}:{self._ports[seat]}"
            cluster.setdefault(seat.role, []).append(address)
        mixes_fabrics = len({member.report["has_rdma"] for member in self.nodes}) > 1
        servers_see_chief = all(map(self.works_with_chief, self.with_role(SERVER)))

        def wire_node(member: NodeClient) -> None:
            interface = member.report["interfaces"][self._addresses[member.id]]
            wiring = ClusterSpec(cluster, interface, mixes_fabrics, servers_see_chief)
            if share := self.shares.get(member.id):
                wiring = wiring._replace(shards=share.partitions, ignite=share.ignite)
            names = [seat.name for seat in seats if seat.node == member.id]
            member.call("wire", tasks=names, wiring=wiring._asdict())

        threads.side_by_side(wire_node, self._nodes_of(seats))

    def mirror(self, seat: TaskId, listing: Tree, *, is_idle: bool) -> None:
        attempt = self._attempt + self.restarts.get(seat, 0) if is_idle else None
        arguments = {"task": seat.name, "listing": listing, "attempt": attempt}
        with self.member(seat).open("mirror", **arguments) as channel:
            mirror.send(self._job, channel)

    def ask(self, seats: Sequence[TaskId], request: str) -> None:
        """In the background, since a node may be out of reach."""
        active = [seat for seat in seats if self.status(seat).is_active]

        def ask_node(member: NodeClient) -> None:
            names = [seat.name for seat in active if seat.node == member.id]
            try:
                member.call("ask", tasks=names, request=request)
            except FerryError:  # it then stops them by itself
                return

        for member in self._nodes_of(active):
            threads.in_background(ask_node, member)

    def works_with_chief(self, seat: TaskId) -> bool:
        """A server writes its part of each checkpoint, which belongs with the rest."""
        is_beside = seat.role == SERVER and self.member(seat).report["sees_chief"]
        return bool(seat == self.seats[0] or is_beside)

    def whereabouts(self, seats: Sequence[TaskId]) -> str:
        by_host: dict[str, list[str]] = {}
        for seat in seats[:_MOST_NAMED]:
            gpus = ",".join(str(gpu["index"]) for gpu in self.gpus(seat))
            words = seat.title + f" (GPU {gpus})" * bool(gpus)
            by_host.setdefault(self.member(seat).host, []).append(words)
        more = [f"and {len(seats) - _MOST_NAMED} more"] * (len(seats) > _MOST_NAMED)
        return "; ".join([*(f"{', '.join(on)} on {host}" for host, on in by_host.items()), *more])

    def describe(self, seat: TaskId) -> Json:
        status = self.status(seat)
        return {
            "role": seat.role,
            "index": seat.number,
            "host": self.member(seat).host,
            "state": State.PREPARING if status.state == State.QUEUED else status.state,
            "exit_code": status.exit_code,
            "gpus": self.gpus(seat),
            "id": f"{seat.node}:{seat.name}",
            "has_own_outputs": not self.works_with_chief(seat),
        }

    def _prepare(self, seat: TaskId) -> None:
        self._runs[seat] = self.member(seat).call(
            "prepare",
            task=seat.name,
            attempt=self._attempt,
            restarts=self.restarts.get(seat, 0),
            gpus=self.gpus(seat),
            works_with_chief=self.works_with_chief(seat),
        )

    def _find_addresses(
        self, newcomers: Sequence[NodeClient], seats: Sequence[TaskId], *, is_patient: bool
    ) -> dict[str, str]:
        ports: dict[str, list[int]] = {}
        for seat in seats:
            ports.setdefault(seat.node, []).append(self._ports[seat])
        new = [(member.endpoint, ports[member.id]) for member in newcomers]
        settled = [m.endpoint._replace(addresses=[self._addresses[m.id]]) for m in self.nodes]

        def probe_from(member: NodeClient) -> probing.Findings:
            targets = [*new, *((endpoint, []) for endpoint in settled if member in newcomers)]
            found: probing.Findings = member.call("probe", targets=targets, is_patient=is_patient)
            return found

        everyone = [*self.nodes, *newcomers]
        seen_from = list(
            zip((m.host for m in everyone), threads.side_by_side(probe_from, everyone))
        )
        endpoints = [*settled, *(member.endpoint for member in newcomers)]
        return {
            endpoint.node: probing.common_address(endpoint, seen_from) for endpoint in endpoints
        }

    def _nodes_of(self, seats: Sequence[TaskId]) -> list[NodeClient]:
        return [self._members[node] for node in dict.fromkeys(seat.node for seat in seats)]
