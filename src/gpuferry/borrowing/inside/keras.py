"""Keras 3 on a borrowed GPU."""

from __future__ import annotations

import copy
import sys
import time
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpuferry.borrowing.inside.lender import HERE, THERE, Lender
from gpuferry.borrowing.inside.patches import Patches

_REPORTING_S = 1
_LONGEST_LEAD_S = 0.3
_MOST_STEPS = 256
_LARGEST_BYTES = 2**30  # gRPC cannot send twice that
_HOSTS_CPU = f"{THERE}/device:CPU:0"


def mind_the_stand_in(lender: Lender, patches: Patches) -> None:
    """A CPU that is listed as a GPU has no cuDNN, and Keras would not compile for it."""
    if lender.lends_cpu:
        rnn = sys.modules.get("keras.src.backend.tensorflow.rnn")
        trainer = getattr(sys.modules.get("keras.src.trainers.trainer"), "Trainer", None)
        for owner, name in ((rnn, "_is_gpu_available"), (trainer, "_resolve_auto_jit_compile")):
            if hasattr(owner, name):
                patches.set(owner, name, lambda *_: False)


def stop_waiting_for_each_step(lender: Lender, patches: Patches) -> None:
    """The same batches go through the same step in the same order. Only the waits are gone."""
    tf = import_module("tensorflow")
    _keep_arrays_there(tf, lender, patches)
    for phase in ("train", "test"):
        _fetch_logs_seldom(tf, f"on_{phase}_batch_end", patches)


def _fetch_logs_seldom(tf: Any, hook: str, patches: Patches) -> None:
    """A step is sent without waiting. It is reading its logs that takes round trips."""
    callbacks = import_module("keras").callbacks
    is_default = import_module("keras.src.utils").is_default

    def reads_logs(callback: Any) -> bool:
        if type(callback) in (callbacks.ModelCheckpoint, callbacks.BackupAndRestore):
            return bool(callback.save_freq != "epoch")
        hooks = (getattr(callback, hook), callback.on_batch_end)
        return type(callback) is not callbacks.ProgbarLogger and not all(map(is_default, hooks))

    @patches.around(callbacks.CallbackList, hook)
    def on_batch_end(original: Any, listed: Any, batch: int, logs: Any = None) -> Any:
        if any(map(reads_logs, listed.callbacks)):
            return original(listed, batch, logs)
        pace = vars(listed).setdefault("_ferry_pace", _Pace())
        pace.follow(next(filter(tf.is_tensor, tf.nest.flatten(logs)), None))
        is_shown = getattr(listed._progbar, "verbose", 0) == 1 and pace.is_time_to_report()
        return getattr(listed, f"_{hook}")(batch, logs if is_shown else None)


class _Pace:
    """Keeps enough steps on their way to fill the link, but few enough for Ctrl-C to be prompt."""

    def __init__(self) -> None:
        self._on_their_way: deque[tuple[float, Any]] = deque()
        self._most = 2
        self._reported_at = 0.0

    def follow(self, result: Any) -> None:
        if hasattr(result, "_shape_tuple"):
            self._on_their_way.append((time.monotonic(), result))
        while len(self._on_their_way) > self._most:
            sent_at, oldest = self._on_their_way.popleft()
            oldest._shape_tuple()  # which comes with the host's word that the step is done
            is_prompt = time.monotonic() - sent_at < _LONGEST_LEAD_S
            self._most = min(self._most + 1, _MOST_STEPS) if is_prompt else max(self._most - 1, 2)

    def is_time_to_report(self) -> bool:
        if time.monotonic() - self._reported_at < _REPORTING_S:
            return False
        self._reported_at = time.monotonic()
        return True


def _keep_arrays_there(tf: Any, lender: Lender, patches: Patches) -> None:
    """Sent once rather than in every epoch. Keras still chooses each batch's rows."""
    trainer = import_module("keras.src.backend.tensorflow.trainer").TensorFlowTrainer

    # Of the places that get both the model and its data, this one is not on `predict`'s way.
    @patches.around(trainer, "_maybe_symbolic_build")
    def symbolic_build(original: Any, model: Any, iterator: Any = None, **rest: Any) -> Any:
        makers = ("make_train_function", "make_test_function")
        is_plain = all(getattr(type(model), name) is getattr(trainer, name) for name in makers)
        is_plain &= model.steps_per_execution == 1 and model._distribute_strategy is None
        if is_plain and lender.default_device and iterator and _is_over_arrays(tf, iterator):
            iterator._distributed_dataset = _RemoteBatches(tf, iterator.data_adapter)
        return original(model, iterator=iterator, **rest)


def _is_over_arrays(tf: Any, epochs: Any) -> bool:
    adapter, ndarray = epochs.data_adapter, import_module("numpy").ndarray
    return (
        type(adapter).__name__ == "ArrayDataAdapter"
        and isinstance(epochs._distributed_dataset, tf.data.Dataset)
        and not epochs.steps_per_epoch  # which may use only a little of them
        and all(
            type(array) is ndarray and array.dtype.kind in "biuf" and array.nbytes < _LARGEST_BYTES
            for array in tf.nest.flatten(adapter._inputs)
        )
    )


class _RemoteBatches:
    def __init__(self, tf: Any, adapter: Any) -> None:
        self._tf = tf
        of_numbers = copy.copy(adapter)
        of_numbers._inputs = import_module("numpy").arange(adapter._num_samples)
        self._rows = of_numbers.get_tf_dataset()
        slicing = import_module("keras.src.trainers.data_adapters.array_slicing")
        with tf.device(HERE):
            arrays = slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
        self._structure = import_module("keras").tree.lists_to_tuples(arrays)
        with tf.device(_HOSTS_CPU):
            self._arrays = [tf.identity(array) for array in tf.nest.flatten(self._structure)]
        self._shapes = [array.shape[1:].as_list() for array in self._arrays]
        self._structure = tf.nest.map_structure(lambda _: 0, self._structure)

    def __iter__(self) -> Iterator[Any]:
        tf, axis = self._tf, self._tf.constant(0)
        for rows in self._rows:
            with tf.device(_HOSTS_CPU):
                batch = [tf.raw_ops.GatherV2(params=a, indices=rows, axis=axis) for a in self._arrays]
            for part, shape in zip(batch, self._shapes):
                part._tensor_shape = tf.TensorShape([len(rows), *shape])  # or Keras would ask there
            yield tf.nest.pack_sequence_as(self._structure, batch)
