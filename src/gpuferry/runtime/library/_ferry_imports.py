"""Patches a framework for a distributed job just after its import, so the script is unchanged."""

import os
import sys

# The variable that asks for a patch, the module to patch, and the patch's module and function.
_PATCHES = (
    ("FERRY_CHECKPOINT_DEVICE", "tensorflow", "_ferry_patches", "save_on_the_chief"),
    ("FERRY_MOST_WORKERS", "tensorflow", "_ferry_patches", "admit_later_workers"),
    ("FERRY_MEND_KERAS", "keras", "_ferry_patches", "fix_multi_worker_fit"),
    ("FERRY_PROFILE_TF", "tensorflow", "_ferry_profile", "of_tensorflow"),
    ("FERRY_PROFILE_JAX", "jax", "_ferry_profile", "of_jax"),
    ("JAX_PROCESS_ID", "jax", "_ferry_patches", "fill_in_the_cluster"),
    ("HOROVOD_RANK", "horovod.common.basics", "_ferry_horovod", "refuse_to_train_alone"),
)


def install() -> None:
    for variable, module, ours, function in _PATCHES:
        if variable in os.environ:
            _adapt(module, ours, function)


def _adapt(name: str, ours: str, function: str) -> None:
    def adapt(module: object) -> None:
        try:
            getattr(__import__(ours), function)(module)
        except Exception as error:  # which TensorFlow's own import would swallow
            sys.exit(f"ferry: cannot adapt this {name} to several tasks: {error!r}")

    __import__("_ferry_hooks").after_import(name, adapt)
