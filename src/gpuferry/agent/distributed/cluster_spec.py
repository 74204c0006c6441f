"""The variables by which each framework learns of the job's other tasks. Pure."""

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

_PROXY_EXEMPTIONS = ("no_proxy", "NO_PROXY", "no_grpc_proxy")


class ClusterSpec(NamedTuple):
    """What a task is told, once every task is ready."""

    cluster: Cluster
    interface: str
    mixes_fabrics: bool = False  # some nodes have RDMA, and some do not
    servers_see_chief: bool = True
    shards: Sequence[str] | Sequence[int] | None = None
    ignite: Json | None = None


def variables_for(
    shape: Topology, seat: TaskId, wiring: ClusterSpec, gpu_count: int, given: Mapping[str, str]
) -> dict[str, str]:
    """`given` is the task's environment so far. The user's word on networks stands."""
    defaults = {
        "NCCL_SOCKET_IFNAME": f"={wiring.interface}",  # or it would be taken as a prefix
        "GLOO_SOCKET_IFNAME": wiring.interface,
        **({"NCCL_IB_DISABLE": "1"} if wiring.mixes_fabrics else {}),
    }
    by_launcher = {TF: _for_tf, TORCHRUN: _for_torchrun, JAX: _for_jax, HOROVOD: _for_horovod}
    if wiring.ignite and seat.role == WORKER:
        defaults["FERRY_IGNITE"] = json.dumps(wiring.ignite)
    make = by_launcher.get(shape.launcher)
    return {
        **{name: value for name, value in defaults.items() if name not in given},
        **_past_the_proxy(wiring.cluster, given),
        **(make(shape, seat, wiring, max(gpu_count, 1)) if make else {}),
    }


def _past_the_proxy(cluster: Cluster, given: Mapping[str, str]) -> dict[str, str]:
    """gRPC hangs without a word on a proxy that cannot reach a peer. Downloads still use it."""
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


def _for_tf(shape: Topology, seat: TaskId, wiring: ClusterSpec, _: int) -> dict[str, str]:
    # A chief would wait for ever for a listed evaluator that does not serve.
    cluster: dict[str, object] = {
        role: tasks
        for role, tasks in wiring.cluster.items()
        if role != EVALUATOR or role == seat.role
    }
    if shape.is_elastic and seat.role == WORKER:  # which knows no other, and so misses none
        cluster[WORKER] = {str(seat.number): wiring.cluster[WORKER][seat.number]}
    task = {"type": seat.role, "index": seat.number}
    variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
    if shape.servers:
        variables["GRPC_FAIL_FAST"] = "use_caller"  # lets a chief notice a worker's restart
    if seat.role == CHIEF and shape.is_elastic:
        variables["FERRY_MOST_WORKERS"] = str(shape.most_nodes * shape.workers_per_node)
    if seat.role == CHIEF and not wiring.servers_see_chief:
        variables["FERRY_CHECKPOINT_DEVICE"] = "/job:chief"
    return variables


def _for_torchrun(_: Topology, seat: TaskId, wiring: ClusterSpec, processes: int) -> dict[str, str]:
    """torchrun reads each of its options from PET_NAME too, also when a shell script starts it."""
    workers = wiring.cluster[WORKER]
    address, _colon, port = workers[0].partition(":")
    return {
        "PET_NNODES": str(len(workers)),
        "PET_NODE_RANK": str(seat.number),
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }


def _for_jax(_: Topology, seat: TaskId, wiring: ClusterSpec, devices: int) -> dict[str, str]:
    workers = wiring.cluster[WORKER]
    return {
        "JAX_COORDINATOR_ADDRESS": workers[0],
        "JAX_COORDINATOR_BIND_ADDRESS": workers[0],
        "JAX_NUM_PROCESSES": str(len(workers)),
        "JAX_PROCESS_ID": str(seat.number),
        # Under Slurm it would take one GPU of the node's.
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(devices))),
    }


def _for_horovod(_: Topology, seat: TaskId, wiring: ClusterSpec, processes: int) -> dict[str, str]:
    """All but a process's rank and the choice of Gloo or MPI, which `_ferry_horovod.py` adds."""
    workers = wiring.cluster[WORKER]
    address, _colon, port = workers[0].partition(":")
    return {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
        "HOROVOD_GLOO_IFACE": wiring.interface,
        "HOROVOD_HOSTNAME": seat.name,
        "HOROVOD_SIZE": str(len(workers) * processes),
        "HOROVOD_LOCAL_SIZE": str(processes),
        "HOROVOD_CROSS_RANK": str(seat.number),
        "HOROVOD_CROSS_SIZE": str(len(workers)),
    }
