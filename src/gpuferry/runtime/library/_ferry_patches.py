"""Patches for TensorFlow, Keras and JAX in a distributed job. `_ferry_imports` applies them."""

import functools
import inspect
import json
import os
import sys
import threading
import time
from importlib import import_module
from typing import Any, List

_POLL_S = 0.5


def save_on_the_chief(tf: Any) -> None:
    """Write checkpoints on the chief, or each server would write its part to its own disk."""
    for options in (
        tf.train.CheckpointOptions,
        tf.saved_model.SaveOptions,
        tf.saved_model.LoadOptions,
    ):
        _default_io_device(options, os.environ["FERRY_CHECKPOINT_DEVICE"])


def _default_io_device(options: Any, device: str) -> None:
    initialize = options.__init__

    def initialize_with_device(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(self, *arguments, **keywords)
        self.experimental_io_device = self.experimental_io_device or device

    options.__init__ = initialize_with_device


def admit_later_workers(_: Any) -> None:
    """Let workers join a coordinator that has started.

    TensorFlow's coordinator waits for every worker that it is told of, and can be told of no more.
    So the patched one connects to the workers that are present, but makes queues for all that may
    come. A later worker's feeding thread waits until ferry's cluster file lists it, and then
    connects.
    """
    module = import_module("tensorflow.python.distribute.coordinator.cluster_coordinator")
    if not (
        hasattr(module.Worker, "_process_queue") and hasattr(module, "WorkerPreemptionHandler")
    ):
        print("ferry: with this TensorFlow, the chief cannot use later workers", file=sys.stderr)
        return
    initialize, feed = module.Cluster.__init__, module.Worker._process_queue
    joining = threading.Lock()

    def make_room_for_all(cluster: Any, strategy: Any) -> None:
        present = strategy._num_workers
        strategy._num_workers = int(os.environ["FERRY_MOST_WORKERS"])
        try:
            initialize(cluster, strategy)
        finally:
            strategy._num_workers = present

    def feed_once_admitted(worker: Any) -> None:
        while len(_listed()) <= worker.worker_index:
            time.sleep(_POLL_S)
        with joining:
            _connect(worker.failure_handler, _listed())
        feed(worker)

    module.Cluster.__init__, module.Worker._process_queue = make_room_for_all, feed_once_admitted


def _listed() -> List[str]:
    with open(os.environ["FERRY_CLUSTER"]) as listing:
        return list(json.load(listing)["worker"])


def _connect(handler: Any, addresses: List[str]) -> None:
    """Connect to new workers through TensorFlow's mechanism for reconnecting a restarted one."""
    definition = handler._server_def
    [known] = [job.tasks for job in definition.cluster.job if job.name == "worker"]
    if len(known) >= len(addresses):
        return
    [filters] = [
        job.tasks for job in definition.cluster_device_filters.jobs if job.name == "worker"
    ]
    with handler._cluster_update_lock:
        for number in range(len(known), len(addresses)):
            known[number] = addresses[number]
            filters[number].CopyFrom(filters[0])
        handler._cluster_due_for_update_or_finish.set()
        handler._worker_up_cond.wait()


def fix_multi_worker_fit(keras: Any) -> None:
    """Make Keras 3's `fit` work under MultiWorkerMirroredStrategy.

    The training step needs no change. The code around it mistakes a per-replica batch for a tensor,
    and averages the step's scalar logs along an axis that they lack.
    """
    if keras.backend.backend() != "tensorflow":
        return
    tf, trainer = import_module("tensorflow"), import_module("keras.src.backend.tensorflow.trainer")
    build, reduce = keras.Model._maybe_symbolic_build, trainer.reduce_per_replica

    def is_multi_worker(strategy: Any) -> bool:
        return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def build_from_one_replica(model: Any, iterator: Any = None, data_batch: Any = None) -> Any:
        strategy = model.distribute_strategy
        if not is_multi_worker(strategy):
            return build(model, iterator=iterator, data_batch=data_batch)
        if iterator is not None:
            data_batch = next(iter(iterator._distributed_dataset))
        with strategy.scope():
            return model._symbolic_build(
                data_batch=strategy.experimental_local_results(data_batch)[0]
            )

    def reduce_logs(values: Any, strategy: Any, reduction: str) -> Any:
        if not (is_multi_worker(strategy) and reduction == "auto"):
            return reduce(values, strategy, reduction)
        return tf.nest.map_structure(
            lambda value: strategy.reduce("MEAN", value, axis=None), values
        )

    keras.Model._maybe_symbolic_build = build_from_one_replica
    trainer.reduce_per_replica = reduce_logs  # type: ignore[attr-defined]


def fill_in_the_cluster(jax: Any) -> None:
    """Pass the job's cluster to `jax.distributed.initialize()`, which cannot detect ferry's."""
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
    """Bind Gloo to the job's interface, since the host's name often resolves to loopback."""
    library = import_module("jax._src.lib")
    core: Any = getattr(library, "_jax", None) or getattr(library, "xla_extension", None)
    if hasattr(core, "make_gloo_tcp_collectives"):
        core.make_gloo_tcp_collectives = functools.partial(
            core.make_gloo_tcp_collectives, interface=os.environ["GLOO_SOCKET_IFNAME"]
        )
