"""What the chief of a ParameterServerStrategy needs to work on machines that are only a pool."""

import json
import os
import sys
import threading
import time
from importlib import import_module
from typing import Any, List

_POLL_S = 0.5


def save_on_the_chief(tf: Any) -> None:
    """Or each server would write its part of a checkpoint to its own disk."""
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
    """A coordinator waits for every worker that it is told of, and can be told of no more.

    So it connects to those that are there, but makes its queues for all that may come. The thread
    that feeds a later one waits until ferry's list has it, and then connects.
    """
    module = import_module("tensorflow.python.distribute.coordinator.cluster_coordinator")
    if not (
        hasattr(module.Worker, "_process_queue") and hasattr(module, "WorkerPreemptionHandler")
    ):
        print("ferry: with this TensorFlow, the chief cannot use later workers", file=sys.stderr)
        return
    initialize, feed, joining = (
        module.Cluster.__init__,
        module.Worker._process_queue,
        threading.Lock(),
    )

    def make_room_for_all(cluster: Any, strategy: Any) -> None:
        present, strategy._num_workers = (
            strategy._num_workers,
            int(os.environ["FERRY_MOST_WORKERS"]),
        )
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
    """By the way in which it takes back a worker that has been restarted."""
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
