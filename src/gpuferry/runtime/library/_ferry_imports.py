"""Applies ferry's patches to the frameworks as a job imports them."""

import os
import sys

# The variable that asks for a patch, the module to patch, and the patch's module and function.
_PATCHES = (
    ("FERRY_GATES", "tensorflow", "_ferry_private", "guard_tensorflow"),
    ("FERRY_GATES", "torch.distributed", "_ferry_private", "guard_torch"),
    ("FERRY_GATES", "jax", "_ferry_private", "guard_jax"),
    ("FERRY_CHECKPOINT_DEVICE", "tensorflow", "_ferry_patches", "save_on_the_chief"),
    ("FERRY_MOST_WORKERS", "tensorflow", "_ferry_patches", "admit_later_workers"),
    ("FERRY_MEND_KERAS", "keras", "_ferry_patches", "fix_multi_worker_fit"),
    ("FERRY_PROFILE_TF", "tensorflow", "_ferry_profile", "profile_tensorflow"),
    ("FERRY_PROFILE_JAX", "jax", "_ferry_profile", "profile_jax"),
    ("JAX_PROCESS_ID", "jax", "_ferry_patches", "fill_in_the_cluster"),
    ("HOROVOD_RANK", "horovod.common.basics", "_ferry_horovod", "refuse_to_train_alone"),
)


def install() -> None:
    for variable, module, patch_module, function in _PATCHES:
        if variable in os.environ:
            _patch_after_import(module, patch_module, function)


def _patch_after_import(name: str, patch_module: str, function: str) -> None:
    def patch(module: object) -> None:
        try:
            getattr(__import__(patch_module), function)(module)
        except Exception as error:  # exit, since TensorFlow's own import swallows exceptions
            if patch_module == "_ferry_private":
                way_out = "--trust-network runs the job with open ports"
                sys.exit(f"ferry: cannot keep this {name}'s ports private: {error!r}; {way_out}")
            sys.exit(f"ferry: cannot adapt this {name} to several tasks: {error!r}")

    __import__("_ferry_hooks").after_import(name, patch)
