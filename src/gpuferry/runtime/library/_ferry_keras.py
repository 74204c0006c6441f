"""Keras 3's `fit` under MultiWorkerMirroredStrategy.

Its training step is right as it is. Around that, it mistakes a replica's batch for a tensor, and
averages the step's scalar logs along an axis that they lack.
"""

from importlib import import_module
from typing import Any


def mend_fit(keras: Any) -> None:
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
