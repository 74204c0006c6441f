"""Adapting a framework to a distributed job just after its import, with the script unchanged."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Dict, List, Optional, Tuple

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
    wanted: Dict[str, List[Tuple[str, str]]] = {}
    for variable, module, *adapter in _ADAPTERS:
        if variable in os.environ:
            wanted.setdefault(module, []).append((adapter[0], adapter[1]))
    if wanted:
        sys.meta_path.insert(0, _Finder(wanted))


class _Finder:
    def __init__(self, wanted: Dict[str, List[Tuple[str, str]]]) -> None:
        self._wanted = wanted
        self._is_looking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Optional[Any]:
        if name not in self._wanted or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                for ours, function in self._wanted.pop(name, ()):
                    try:
                        getattr(import_module(ours), function)(sys.modules[name])
                    except Exception as error:  # which TensorFlow's own import would swallow
                        sys.exit(f"ferry: cannot adapt this {name} to several tasks: {error!r}")

            spec.loader.exec_module = execute_and_adapt
        return spec
