"""Connects a local script to the remote TensorFlow server that lends it GPUs."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from typing import Any

from gpuferry.runtime.services import relay

LOCAL_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
REMOTE_TASK = "/job:worker/replica:0/task:0"


def is_remote(tensor: Any) -> bool:
    try:
        return bool(tensor.device.startswith(REMOTE_TASK))
    except ValueError:  # the remote op that should have made the tensor has failed
        return True


class Lender:
    def __init__(self, access: dict[str, Any]) -> None:
        self.relay_url: str = access["relay"]
        self.socket_folder: str = access["folder"]
        self.lends_cpu = not access["gpus"]  # the host's CPU then stands in for one GPU
        self.gpus: list[dict[str, Any]] = access["gpus"] or [{"device_name": "a remote CPU"}]
        self.default_device = ""  # empty until connected, or if the script hides every GPU
        self.failure: str | None = None  # why connecting failed, which every later op raises
        # Raises the error of a failed remote op, if any.
        self.raise_pending_error: Callable[[], None] = lambda: None
        self._control: socket.socket | None = None
        self._asking = threading.Lock()

    def device(self, gpu: int) -> str:
        return f"{REMOTE_TASK}/device:{'CPU' if self.lends_cpu else 'GPU'}:{gpu}"

    def ask(self, *request: Any) -> Any:
        """Call a method of the server in `runtime.services.device`, and return its answer."""
        with self._asking:
            self._control = self._control or relay.dial(self.relay_url, relay.CONTROL)
            self._control.sendall(json.dumps(request).encode() + b"\n")
            line = self._control.makefile("rb").readline()
        if not line:
            raise ConnectionError("the borrowed GPU is gone")
        answer, problem = json.loads(line)
        if problem:
            raise ValueError(problem)
        return answer

    def answers(self) -> bool:
        try:
            return not self.failure and bool(self.ask("describe"))
        except OSError:
            return False

    def hang_up(self) -> None:
        if self._control:
            self._control.close()
