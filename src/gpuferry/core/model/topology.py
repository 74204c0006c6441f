"""Defines a distributed job's tasks, and decides which node runs each."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json, from_json

CHIEF, WORKER, SERVER, EVALUATOR = ROLES = ("chief", "worker", "ps", "evaluator")
TF, TORCHRUN, JAX, HOROVOD, NO_LAUNCHER = LAUNCHERS = ("tf", "torchrun", "jax", "horovod", "none")
TF_KERAS, KERAS = "tf.keras", "keras"
SECRET = "FERRY_NODE_SECRET"  # kept with the user's secrets, and shown to no task
# A file in the job's folder, which says that Slurm or Spark will start no more of the job's nodes.
STEP_FAILURE = "step-failed"

LEGACY_KERAS = "TF_USE_LEGACY_KERAS"
LEGACY_KERAS_NOTE = (
    "the script's tf.keras is tf_keras (Keras 2), since Keras 3 cannot `fit` under a strategy"
)
# The oldest and newest Keras on which `fit`, patched by `_ferry_patches.py`, gives the same weights
# and logs as on a single worker. In 3.9 the weights match, but the validation loss does not.
MENDED_KERAS = ((3, 10), (3, 16))


class Endpoint(NamedTuple):
    """The addresses and the port at which a node listens."""

    node: str  # the node's job id
    host: str = ""
    addresses: Sequence[str] = ()  # the fastest first
    port: int = 0  # 0 if a scheduler starts the node, which then records the port in its folder
    is_for_servers: bool = False


class Topology(NamedTuple):
    """How many tasks of each role a job has, and how they start. Stored as a plan's `shape`."""

    job: str = ""  # the id of the distributed job, also in a node's plan
    launcher: str = NO_LAUNCHER
    starter: Sequence[str] = ()  # arguments for Python, which then runs the job's command
    nodes: int = 1  # how many nodes run workers
    most_nodes: int = 1
    workers_per_node: int = 1
    servers: int = 0
    server_nodes: int = 0
    has_evaluator: bool = False
    shards: str | None = None
    may_profile: bool = False
    runs_servers: bool = False  # the script is only the chief; ferry runs the other roles
    keras: str | None = None  # `TF_KERAS` or `KERAS`, if the script uses Keras under a strategy
    keras_fits: bool = False
    is_on_one_network: bool = False  # all nodes share one `localhost`
    resumes: str | None = None
    census: Json | None = None  # the Ignite cache's `Census` at the job's original submission
    endpoints: Sequence[Endpoint] = ()  # the preferred first; empty in a node's plan
    is_private: bool = False  # the frameworks' servers start behind gates

    @property
    def is_elastic(self) -> bool:
        return self.most_nodes > self.nodes and not self.shards

    def with_unplaced_nodes(self, job_id: str) -> Topology:
        """List the nodes for a scheduler to start: workers, those that may join, then servers."""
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
        """The name of the task's folder."""
        return f"{self.role}-{self.number}"

    @property
    def title(self) -> str:
        return title_of(self.role, self.number)


def title_of(role: str, number: int) -> str:
    return role if role in (CHIEF, EVALUATOR) else f"{role} {number}"


def node_id(job_id: str, number: int) -> str:
    return f"{job_id}n{number}"


def place_tasks(
    topology: Topology, nodes: Sequence[str], server_nodes: Sequence[str] = ()
) -> list[TaskId]:
    """Put each task on a node. The chief comes first, on the first node; other roles take turns."""
    tasks = [TaskId(CHIEF, 0, nodes[0])] if topology.servers else []
    for place, node in enumerate(nodes):
        tasks += workers_on(topology, node, place)
    in_turn = [*nodes[1:], nodes[0]]
    hosts = server_nodes or in_turn
    tasks += [TaskId(SERVER, n, hosts[n % len(hosts)]) for n in range(topology.servers)]
    if topology.has_evaluator:
        turn = 0 if server_nodes else topology.servers
        tasks.append(TaskId(EVALUATOR, 0, in_turn[turn % len(in_turn)]))
    return tasks


def workers_on(topology: Topology, node: str, place: int) -> list[TaskId]:
    first = place * topology.workers_per_node
    return [TaskId(WORKER, first + n, node) for n in range(topology.workers_per_node)]


def gpus_of(task: TaskId, topology: Topology, gpus: Sequence[Json], for_workers: int) -> list[Json]:
    """Return the task's part of its node's `gpus`. Any past `for_workers` is the evaluator's."""
    if task.role == EVALUATOR:
        return list(gpus[for_workers:])
    if task.role != WORKER:
        return []
    each = max(for_workers // topology.workers_per_node, 1)
    first = task.number % topology.workers_per_node * for_workers // topology.workers_per_node
    return list(gpus[:for_workers][first : first + each])


def keras_3_refusal() -> FerryError:
    return FerryError(
        "Keras 3 cannot `fit` under a parameter server, and its optimizers lose steps there",
        "tf.keras in place of `import keras`, for which ferry brings Keras 2; or no --ps",
    )
