"""The environment variables that tell each framework about the job's other tasks."""

from __future__ import annotations

import json
from typing import Dict, List, Mapping, NamedTuple, Sequence

from gpuferry.core.model.topology import (
    CHIEF,
    EVALUATOR,
    HOROVOD,
    JAX,
    TF,
    TORCHRUN,
    WORKER,
    TaskId,
    Topology,
)
from gpuferry.core.system.records import Json

Cluster = Dict[str, List[str]]  # by role, each task's `address:port`

# The hook that builds a gate replaces this address. Without the hook, JAX fails to bind, and its
# error shows the address as advice.
_UNBINDABLE = "unix:/dev/null/ferry-needs-its-hooks-on-PYTHONPATH-or---trust-network"
_PROXY_EXEMPTIONS = ("no_proxy", "NO_PROXY", "no_grpc_proxy")


class ClusterSpec(NamedTuple):
    """The addresses of all tasks and this task's share of the data, sent once all are ready."""

    cluster: Cluster
    interface: str
    mixes_fabrics: bool = False  # some nodes have RDMA, and some do not
    servers_see_chief: bool = True
    shards: Sequence[str] | Sequence[int] | None = None
    ignite: Json | None = None
    has_room: bool = False  # more workers may still join


def variables_for(
    topology: Topology, task: TaskId, spec: ClusterSpec, gpu_count: int, given: Mapping[str, str]
) -> dict[str, str]:
    """Return a task's variables. Network settings that are already in `given` are kept."""
    defaults = {
        "NCCL_SOCKET_IFNAME": f"={spec.interface}",  # without `=`, NCCL takes the name as a prefix
        "GLOO_SOCKET_IFNAME": spec.interface,
        **({"NCCL_IB_DISABLE": "1"} if spec.mixes_fabrics else {}),
    }
    by_launcher = {TF: _for_tf, TORCHRUN: _for_torchrun, JAX: _for_jax, HOROVOD: _for_horovod}
    if spec.ignite and task.role == WORKER:
        defaults["FERRY_IGNITE"] = json.dumps(spec.ignite)
    make = by_launcher.get(topology.launcher)
    return {
        **{name: value for name, value in defaults.items() if name not in given},
        **_proxy_exemptions(spec.cluster, given),
        **(make(topology, task, spec, max(gpu_count, 1)) if make else {}),
    }


def _proxy_exemptions(cluster: Cluster, given: Mapping[str, str]) -> dict[str, str]:
    """Exempt the tasks from the proxy, since gRPC hangs silently if a proxy cannot reach them."""
    if not any(name.lower().endswith("_proxy") and name not in _PROXY_EXEMPTIONS for name in given):
        return {}
    peers = [task.partition(":")[0] for tasks in cluster.values() for task in tasks]
    general = given.get("no_proxy") or given.get("NO_PROXY") or ""
    exempt = {name: given.get(name) or general for name in _PROXY_EXEMPTIONS}
    return {
        name: ",".join(dict.fromkeys(filter(None, [earlier, "localhost", "127.0.0.1", *peers])))
        for name, earlier in exempt.items()
        if earlier != "*"
    }


def _for_tf(topology: Topology, task: TaskId, spec: ClusterSpec, _: int) -> dict[str, str]:
    # A chief would wait for ever for a listed evaluator that does not serve.
    cluster: dict[str, object] = {
        role: tasks
        for role, tasks in spec.cluster.items()
        if role != EVALUATOR or role == task.role
    }
    # An elastic worker is told of no other worker, so it waits for none.
    if topology.is_elastic and task.role == WORKER:
        cluster[WORKER] = {str(task.number): spec.cluster[WORKER][task.number]}
    own = {"type": task.role, "index": task.number}
    variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": own})}
    if topology.servers:
        variables["GRPC_FAIL_FAST"] = "use_caller"  # lets a chief notice a worker's restart
    if task.role == CHIEF and (topology.is_elastic or spec.has_room):
        variables["FERRY_MOST_WORKERS"] = str(topology.most_nodes * topology.workers_per_node)
    if task.role == CHIEF and not spec.servers_see_chief:
        variables["FERRY_CHECKPOINT_DEVICE"] = "/job:chief"
    return variables


def _for_torchrun(_: Topology, task: TaskId, spec: ClusterSpec, processes: int) -> dict[str, str]:
    """Set torchrun's options as PET_NAME, which it reads even when a shell script starts it."""
    workers = spec.cluster[WORKER]
    address, _colon, port = workers[0].partition(":")
    return {
        "PET_NNODES": str(len(workers)),
        "PET_NODE_RANK": str(task.number),
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }


def _for_jax(topology: Topology, task: TaskId, spec: ClusterSpec, devices: int) -> dict[str, str]:
    workers = spec.cluster[WORKER]
    return {
        "JAX_COORDINATOR_ADDRESS": workers[0],
        "JAX_COORDINATOR_BIND_ADDRESS": _UNBINDABLE if topology.is_private else workers[0],
        "JAX_NUM_PROCESSES": str(len(workers)),
        "JAX_PROCESS_ID": str(task.number),
        # Without this, JAX under Slurm would take only one of the node's GPUs.
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(devices))),
    }


def _for_horovod(_: Topology, task: TaskId, spec: ClusterSpec, processes: int) -> dict[str, str]:
    """Set all but the rank and the choice of Gloo or MPI, which `_ferry_horovod.py` adds."""
    workers = spec.cluster[WORKER]
    address, _colon, port = workers[0].partition(":")
    return {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
        "HOROVOD_GLOO_IFACE": spec.interface,
        "HOROVOD_HOSTNAME": task.name,
        "HOROVOD_SIZE": str(len(workers) * processes),
        "HOROVOD_LOCAL_SIZE": str(processes),
        "HOROVOD_CROSS_RANK": str(task.number),
        "HOROVOD_CROSS_SIZE": str(len(workers)),
    }
