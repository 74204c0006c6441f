"""The tasks of one attempt, across their nodes: starting them together, and reaching each."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, Collection, Mapping, Sequence

from gpuferry.agent.distributed import network
from gpuferry.agent.distributed.cluster_spec import Cluster, ClusterSpec
from gpuferry.agent.distributed.coordinator import vouching
from gpuferry.agent.distributed.coordinator.locality import Share
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.distributed.data import mirror
from gpuferry.agent.run.stalls import Lull, Work
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.samples import Sample
from gpuferry.core.model.state import KILL, State, Status
from gpuferry.core.model.topology import (
    EVALUATOR,
    SERVER,
    WORKER,
    Endpoint,
    TaskId,
    gpus_of,
)
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_MOST_NAMED = 16
_NO_GPUS: Json = {"gpus": [], "for_workers": 0}


class TaskFailed(Exception):
    def __init__(self, task: TaskId) -> None:
        self.task = task


class TaskGroup:
    """Lets the coordinator treat tasks on many nodes as one set."""

    def __init__(
        self, job: Job, attempt: int, nodes: Sequence[NodeClient], pause: Callable[[float], None]
    ) -> None:
        self.tasks: list[TaskId] = []  # the chief comes first
        self.restarts: dict[TaskId, int] = {}
        self.shares: dict[str, Share] = {}  # by node
        self._job = job
        self._topology = job.plan.topology
        self._attempt = attempt
        self._nodes = {node.id: node for node in nodes}
        self._pause = pause
        self._leases: dict[str, Json] = {}
        self._addresses: dict[str, str] = {}
        self._ports: dict[TaskId, int] = {}
        self._runs: dict[TaskId, int] = {}
        self._released: set[TaskId] = set()
        if self._topology.is_private:
            threads.in_background(vouching.keep_vouching, nodes)

    @property
    def nodes(self) -> list[NodeClient]:
        return list(self._by_node(self.tasks))

    @property
    def lost_node(self) -> NodeClient | None:
        """The first node that was lost before all its tasks had succeeded, if any."""
        unfinished = (task for task in self.tasks if self.status(task).state != State.SUCCEEDED)
        return next((node for node in map(self.node_of, unfinished) if node.is_lost), None)

    @property
    def has_room(self) -> bool:
        """Whether another node's workers could join: a range allows it, or a node was lost."""
        topology = self._topology
        most = topology.most_nodes * topology.workers_per_node
        return bool(topology.servers and not topology.shards) and len(self.with_role(WORKER)) < most

    def node_of(self, task: TaskId) -> NodeClient:
        return self._nodes[task.node]

    def with_role(self, *roles: str) -> list[TaskId]:
        return [task for task in self.tasks if task.role in roles]

    def report(self, task: TaskId) -> Json:
        """Return the node's report on the task's present run, or nothing if none has come."""
        report: Json = self.node_of(task).report.get("tasks", {}).get(task.name, {})
        return report if report.get("run") == self._runs.get(task) else {}

    def status(self, task: TaskId) -> Status:
        status = Status.from_json(self.report(task))
        is_gone = self.node_of(task).is_lost or task not in self._runs
        return Status(State.LOST) if status.is_active and is_gone else status

    def sample(self) -> Sample:
        running = (self.report(task) for task in self.tasks if self.status(task).is_active)
        return Sample.of_all([Sample(*report.get("sample", ())) for report in running])

    def work_done(self, task: TaskId) -> Work:
        report = self.report(task)
        return Work(report.get("processor_s", 0), report.get("moved_bytes", 0))

    def gpus(self, task: TaskId) -> list[Json]:
        return gpus_of(task, self._topology, **self._leases.get(task.node, _NO_GPUS))

    def connect(self, tasks: Sequence[TaskId], leases: Mapping[str, Json]) -> None:
        """Give the tasks ports, and find addresses at which all nodes reach each other."""
        newcomers = self._by_node(tasks)

        def open_ports(node: NodeClient) -> None:
            own = newcomers[node]
            self._ports.update(zip(own, node.call("open_ports", count=len(own))))

        threads.map_in_threads(open_ports, newcomers)
        try:
            self._addresses.update(self._find_addresses(newcomers, is_patient=False))
        except NodeLost:
            raise
        except FerryError:  # an address that all nodes reach may only have been slow to answer
            self._addresses.update(self._find_addresses(newcomers, is_patient=True))
        if self._topology.is_private:
            self._require_privacy(newcomers)
        self._leases.update(leases)
        self.tasks += tasks

    def start(self, tasks: Sequence[TaskId]) -> None:
        """Prepare the tasks, and let them run the script once all are ready."""
        threads.map_in_threads(self._prepare, tasks)
        while unready := [task for task in tasks if self.status(task).state != State.QUEUED]:
            for task in unready:
                if not self.status(task).is_active:
                    raise TaskFailed(task)
            self._pause(1)
        borrowers = [task for task in tasks if not self.works_with_chief(task)]
        listing = mirror.listing(self._job) if borrowers else mirror.Listing({}, {})
        if not listing.is_empty or self._attempt > 1:
            threads.map_in_threads(lambda task: self.mirror(task, listing, is_idle=True), borrowers)
        self.send_cluster_spec(tasks)

    def admit(self, tasks: Sequence[TaskId], lease: Json) -> None:
        """Start the workers of one more node, and then tell the chief about them."""
        self.connect(tasks, {tasks[0].node: lease})
        try:
            self.start(tasks)
        except (FerryError, TaskFailed) as failure:
            self.ask(tasks, KILL)
            self.tasks = [task for task in self.tasks if task not in tasks]
            if isinstance(failure, TaskFailed):
                raise FerryError(self.status(failure.task).reason or "its worker failed") from None
            raise
        self.send_cluster_spec(self.tasks[:1])

    def release_gpus_of(self, finished: Collection[TaskId]) -> None:
        """Have the nodes give back the GPUs that no other task uses, in the background."""

        def release(node: NodeClient, own: Sequence[TaskId]) -> None:
            kept = [gpu["uuid"] for task in own if task not in done for gpu in self.gpus(task)]
            with suppress(FerryError):  # on failure, the node keeps the GPUs until the job ends
                node.call("keep_gpus", uuids=kept)

        news = {task for task in finished if self.gpus(task)} - self._released
        done = self._released = self._released | news
        for node, own in self._by_node(self.tasks).items():
            if news.intersection(own):
                threads.in_background(release, node, own)

    def lulls(self) -> dict[str, Lull | None]:
        """Return the lull of each task that the training depends on, by its name and host."""
        return {
            f"{task.title} on {self.node_of(task).host}": lull and Lull(*lull)
            for task in self.tasks
            if task.role != EVALUATOR and self.status(task).is_active
            for lull in [self.report(task).get("lull")]
        }

    def restart(self, task: TaskId) -> None:
        self.restarts[task] = self.restarts.get(task, 0) + 1
        self.start([task])

    def send_cluster_spec(self, tasks: Sequence[TaskId]) -> None:
        """Send the tasks every task's address, which also starts those that are ready."""
        cluster: Cluster = {}
        for task in self.tasks:
            address = f"{self._addresses[task.node]}:{self._ports[task]}"
            cluster.setdefault(task.role, []).append(address)
        mixes_fabrics = len({node.report["has_rdma"] for node in self.nodes}) > 1
        servers_see_chief = all(map(self.works_with_chief, self.with_role(SERVER)))
        by_node = self._by_node(tasks)

        def send_to_node(node: NodeClient) -> None:
            interface = node.report["interfaces"][self._addresses[node.id]]
            spec = ClusterSpec(cluster, interface, mixes_fabrics, servers_see_chief)
            spec = spec._replace(has_room=self.has_room)
            if share := self.shares.get(node.id):
                spec = spec._replace(shards=share.partitions, ignite=share.ignite)
            node.call("wire", tasks=[task.name for task in by_node[node]], wiring=spec._asdict())

        threads.map_in_threads(send_to_node, by_node)

    def mirror(self, task: TaskId, listing: mirror.Listing, *, is_idle: bool) -> None:
        attempt = self._attempt + self.restarts.get(task, 0) if is_idle else None
        arguments = {"task": task.name, "listing": listing.outputs, "attempt": attempt}
        if listing.inherited:
            arguments["inherited"] = listing.inherited
        with self.node_of(task).open("mirror", **arguments) as channel:
            mirror.send(self._job, channel)

    def ask(self, tasks: Sequence[TaskId], request: str) -> None:
        """Pass a request to the tasks in the background, since a node may be out of reach."""

        def ask_node(node: NodeClient, own: Sequence[TaskId]) -> None:
            with suppress(FerryError):  # a node that is cut off stops its tasks by itself
                node.call("ask", tasks=[task.name for task in own], request=request)

        active = [task for task in tasks if self.status(task).is_active]
        for node, own in self._by_node(active).items():
            threads.in_background(ask_node, node, own)

    def works_with_chief(self, task: TaskId) -> bool:
        """Say whether the task uses the chief's folder. A server writes checkpoint parts there."""
        is_beside = task.role == SERVER and self.node_of(task).report["sees_chief"]
        return bool(task == self.tasks[0] or is_beside)

    def describe_placement(self, tasks: Sequence[TaskId]) -> str:
        by_host: dict[str, list[str]] = {}
        for task in tasks[:_MOST_NAMED]:
            gpus = ",".join(str(gpu["index"]) for gpu in self.gpus(task))
            label = f"{task.title} (GPU {gpus})" if gpus else task.title
            by_host.setdefault(self.node_of(task).host, []).append(label)
        more = [f"and {len(tasks) - _MOST_NAMED} more"] if len(tasks) > _MOST_NAMED else []
        return "; ".join([*(f"{', '.join(on)} on {host}" for host, on in by_host.items()), *more])

    def describe(self, task: TaskId) -> Json:
        status = self.status(task)
        return {
            "role": task.role,
            "index": task.number,
            "host": self.node_of(task).host,
            "state": State.PREPARING if status.state == State.QUEUED else status.state,
            "exit_code": status.exit_code,
            "gpus": self.gpus(task),
            "id": f"{task.node}:{task.name}",
            "has_own_outputs": not self.works_with_chief(task),
        }

    def _prepare(self, task: TaskId) -> None:
        self._runs[task] = self.node_of(task).call(
            "prepare",
            task=task.name,
            attempt=self._attempt,
            restarts=self.restarts.get(task, 0),
            gpus=self.gpus(task),
            works_with_chief=self.works_with_chief(task),
        )

    def _find_addresses(
        self, newcomers: Mapping[NodeClient, Sequence[TaskId]], *, is_patient: bool
    ) -> dict[str, str]:
        new = [(n.endpoint, [self._ports[task] for task in own]) for n, own in newcomers.items()]
        settled = list(map(self._settled_endpoint, self.nodes))

        def probe_from(node: NodeClient) -> network.Findings:
            targets = [*new, *((endpoint, []) for endpoint in settled if node in newcomers)]
            found: network.Findings = node.call("probe", targets=targets, is_patient=is_patient)
            return found

        everyone = [*self.nodes, *newcomers]
        findings = threads.map_in_threads(probe_from, everyone)
        seen_from = [(node.host, found) for node, found in zip(everyone, findings)]
        endpoints = [*settled, *(node.endpoint for node in newcomers)]
        return {
            endpoint.node: network.common_address(endpoint, seen_from) for endpoint in endpoints
        }

    def _require_privacy(self, newcomers: Collection[NodeClient]) -> None:
        everyone = [*self.nodes, *newcomers]

        def check(node: NodeClient) -> None:
            others = everyone if node in newcomers else newcomers
            endpoints = [self._settled_endpoint(other) for other in others if other is not node]
            node.call("require_privacy", others=endpoints)

        threads.map_in_threads(check, everyone)

    def _settled_endpoint(self, node: NodeClient) -> Endpoint:
        return node.endpoint._replace(addresses=[self._addresses[node.id]])

    def _by_node(self, tasks: Sequence[TaskId]) -> dict[NodeClient, list[TaskId]]:
        grouped: dict[NodeClient, list[TaskId]] = {}
        for task in tasks:
            grouped.setdefault(self.node_of(task), []).append(task)
        return grouped
