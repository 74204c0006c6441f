"""Adapting a framework to a distributed job just after its import, with the script unchanged."""

import os
import sys

# A variable that calls for it, the module to wait for, and the function of ours to give that to.
_ADAPTERS = (
    ("FERRY_CHECKPOINT_DEVICE", "tensorflow", "_ferry_servers", "save_on_the_chief"),
    ("FERRY_MOST_WORKERS", "tensorflow", "_ferry_servers", "admit_later_workers"),
    ("FERRY_MEND_KERAS", "keras", "_ferry_keras", "mend_fit"),
    ("FERRY_PROFILE_TF", "tensorflow", "_ferry_profile", "of_tensorflow"),
    ("FERRY_PROFILE_JAX", "jax", "_ferry_profile", "of_jax"),
    ("JAX_PROCESS_ID", "jax", "_ferry_jax", "fill_in_the_cluster"),
    ("HOROVOD_RANK", "horovod.common.basics", "_ferry_horovod", "refuse_to_train_alone"),
)


def install() -> None:
    for variable, module, ours, function in _ADAPTERS:
        if variable in os.environ:
            _adapt(module, ours, function)


def _adapt(name: str, ours: str, function: str) -> None:
    def adapt(module: object) -> None:
        try:
            getattr(__import__(ours), function)(module)
        except Exception as error:  # which TensorFlow's own import would swallow
            sys.exit(f"ferry: cannot adapt this {name} to several tasks: {error!r}")

    __import__("_ferry_hooks").after_import(name, adapt)
