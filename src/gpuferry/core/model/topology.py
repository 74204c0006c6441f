"""What a distributed job consists of, and which node runs which of its tasks."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from gpuferry.core.system.records import Json, from_json

CHIEF, WORKER, SERVER, EVALUATOR = ROLES = ("chief", "worker", "ps", "evaluator")
TF, TORCHRUN, JAX, HOROVOD, NO_LAUNCHER = LAUNCHERS = ("tf", "torchrun", "jax", "horovod", "none")
TF_KERAS, KERAS = "tf.keras", "keras"
SECRET = "FERRY_NODE_SECRET"  # kept with the user's secrets, and shown to no task
STEP_FAILURE = "step-failed"  # a file in the job's folder: Slurm will start no more of its nodes


class Endpoint(NamedTuple):
    """Where a node answers."""

    node: str  # its id as a job
    host: str = ""
    addresses: Sequence[str] = ()  # the fastest first
    port: int = 0  # none until it has started; a scheduler's leave theirs in their folders
    is_for_servers: bool = False


class Topology(NamedTuple):
    job: str = ""  # the id of the whole
    launcher: str = NO_LAUNCHER
    starter: Sequence[str] = ()  # arguments for Python, which then runs the job's command
    nodes: int = 1  # with workers
    most_nodes: int = 1
    workers_per_node: int = 1
    servers: int = 0
    server_nodes: int = 0
    has_evaluator: bool = False
    shards: str | None = None
    may_profile: bool = False
    runs_servers: bool = False  # the script is only a coordinator, so ferry is the rest
    keras: str | None = None  # what the script calls it, if it is used under a strategy
    keras_fits: bool = False
    is_on_one_network: bool = False  # all mean the same by `localhost`
    resumes: str | None = None
    census: Json | None = None  # of its Ignite cache, when the first of its line was submitted
    endpoints: Sequence[Endpoint] = ()  # only the whole knows them, the preferred first

    @property
    def is_elastic(self) -> bool:
        return self.most_nodes > self.nodes and not self.shards

    def with_unplaced_nodes(self, job_id: str) -> Topology:
        """For a scheduler to start: the workers', those that may join, and then the servers'."""
        everyone = range(self.most_nodes + self.server_nodes)
        return self._replace(
            endpoints=[
                Endpoint(node_id(job_id, n), is_for_servers=n >= self.most_nodes) for n in everyone
            ],
            is_on_one_network=len(everyone) == 1,
        )

    @classmethod
    def from_json(cls, record: Json) -> Topology:
        endpoints = [from_json(Endpoint, endpoint) for endpoint in record["endpoints"]]
        return from_json(cls, record)._replace(endpoints=endpoints)


class TaskId(NamedTuple):
    role: str
    number: int  # within its role
    node: str

    @property
    def name(self) -> str:
        """Of its folder."""
        return f"{self.role}-{self.number}"

    @property
    def title(self) -> str:
        return title_of(self.role, self.number)


def title_of(role: str, number: int) -> str:
    return role if role in (CHIEF, EVALUATOR) else f"{role} {number}"


def node_id(job_id: str, number: int) -> str:
    return f"{job_id}n{number}"


def cast(shape: Topology, nodes: Sequence[str], server_nodes: Sequence[str] = ()) -> list[TaskId]:
    """The first seat is the chief's, and on the first node. The other roles go round the rest."""
    seats = [TaskId(CHIEF, 0, nodes[0])] if shape.servers else []
    for place, node in enumerate(nodes):
        seats += workers_on(shape, node, place)
    in_turn = [*nodes[1:], nodes[0]]
    homes = server_nodes or in_turn
    seats += [TaskId(SERVER, n, homes[n % len(homes)]) for n in range(shape.servers)]
    if shape.has_evaluator:
        turn = 0 if server_nodes else shape.servers
        seats.append(TaskId(EVALUATOR, 0, in_turn[turn % len(in_turn)]))
    return seats


def workers_on(shape: Topology, node: str, place: int) -> list[TaskId]:
    first = place * shape.workers_per_node
    return [TaskId(WORKER, first + n, node) for n in range(shape.workers_per_node)]


def gpus_of(seat: TaskId, shape: Topology, gpus: Sequence[Json], for_workers: int) -> list[Json]:
    """Of its node's `gpus`. Any beyond the first `for_workers` is the evaluator's."""
    if seat.role == EVALUATOR:
        return list(gpus[for_workers:])
    if seat.role != WORKER:
        return []
    each = max(for_workers // shape.workers_per_node, 1)
    first = seat.number % shape.workers_per_node * for_workers // shape.workers_per_node
    return list(gpus[:for_workers][first : first + each])
