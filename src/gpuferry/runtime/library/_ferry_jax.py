"""`jax.distributed.initialize()` knows Slurm, MPI and some clouds. This tells it of ferry."""

import functools
import inspect
import os
from importlib import import_module
from typing import Any


def fill_in_the_cluster(jax: Any) -> None:
    initialize = jax.distributed.initialize
    cluster = {
        "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
        "num_processes": int(os.environ["JAX_NUM_PROCESSES"]),
        "process_id": int(os.environ["JAX_PROCESS_ID"]),
    }

    @functools.wraps(initialize)
    def initialize_here(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(initialize).bind(*arguments, **keywords).arguments
        return initialize(**dict(cluster, **{k: v for k, v in given.items() if v is not None}))

    jax.distributed.initialize = initialize_here
    _keep_gloo_off_the_host_name()


def _keep_gloo_off_the_host_name() -> None:
    """On CPUs, it would offer its peers whatever that resolves to, which is often loopback."""
    library = import_module("jax._src.lib")
    core: Any = getattr(library, "_jax", None) or getattr(library, "xla_extension", None)
    if hasattr(core, "make_gloo_tcp_collectives"):
        core.make_gloo_tcp_collectives = functools.partial(
            core.make_gloo_tcp_collectives, interface=os.environ["GLOO_SOCKET_IFNAME"]
        )
