"""Runs TensorFlow's server for `ferry borrow`, once the script has configured its GPUs.

Usage: FOLDER DESCRIPTOR. It describes its GPUs on DESCRIPTOR, and reads the relay's URL from stdin.
"""

from __future__ import annotations

import base64
import json
import os
import sys
from functools import reduce
from importlib import import_module
from typing import Any

from . import gates, listening, privacy
from .relay import CONTROL, WORKER


class _Server:
    """Each public method is a request that the borrower can make."""

    def __init__(self, folder: str) -> None:
        self._tf: Any = import_module("tensorflow")
        self._folder = folder
        self._gpus = self._tf.config.list_physical_devices("GPU")

    def describe(self) -> dict[str, Any]:
        gpus = list(map(self._tf.config.experimental.get_device_details, self._gpus))
        return {"version": self._tf.__version__, "gpus": gpus}

    def start(self, gpus: list[Any], variables: dict[str, str]) -> str:
        """Start the server and return its address. `gpus` has (visible, grows, limits) for each."""
        tf, config = self._tf, self._tf.config
        os.environ.update(variables)
        config.set_visible_devices([g for g, (shown, *_) in zip(self._gpus, gpus) if shown], "GPU")
        for gpu, (is_visible, grows, limits) in zip(self._gpus, gpus):
            if is_visible and grows is not None:
                config.experimental.set_memory_growth(gpu, grows)
            if is_visible and limits:
                parts = [config.LogicalDeviceConfiguration(*limit) for limit in limits]
                config.set_logical_device_configuration(gpu, parts)
        settings = import_module("tensorflow.python.eager.context").context().config
        with privacy.private_port(os.path.join(self._folder, WORKER)) as port:
            address = f"{WORKER}:{port}"
            self._server = tf.distribute.Server({"worker": [address]}, config=settings)
        return address

    def gpu_kernels(self) -> str:
        """Return a KernelList, in base64, of what can run on a GPU."""
        known = import_module("tensorflow.python.framework.kernels").get_all_registered_kernels()
        kernels = [each for each in known.kernel if each.device_type in ("GPU", "DEFAULT")]
        return base64.b64encode(type(known)(kernel=kernels).SerializeToString()).decode()

    def switch(self, is_deterministic: bool, uses_tensor_float: bool) -> None:
        import_module("tensorflow.python.util._pywrap_determinism").enable(is_deterministic)
        self._tf.config.experimental.enable_tensor_float_32_execution(uses_tensor_float)

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a TensorFlow function that has to run in the process that has the GPU."""
        return reduce(getattr, name.split("."), self._tf)(*arguments)


def main(folder: str, greeting: int) -> None:
    server, control = _Server(folder), listening.listen(os.path.join(folder, CONTROL))
    details = server.describe()
    try:
        gates.prove_possible()
    except gates.Exposed as obstacle:
        details["exposed"] = str(obstacle)
    os.write(greeting, json.dumps(details).encode() + b"\n")
    privacy.use_relay(input())
    listening.in_background(lambda: (sys.stdin.read(), os._exit(1)))
    while True:
        with control.accept()[0] as borrower:
            for line in borrower.makefile("rb"):
                name, *arguments = json.loads(line)
                try:
                    reply = [getattr(server, name)(*arguments), None]
                except Exception as error:
                    reply = [None, str(error) or type(error).__name__]
                borrower.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
