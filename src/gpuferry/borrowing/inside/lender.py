"""The script's handle on the host's TensorFlow: its devices, and the requests that it takes."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from typing import Any

from gpuferry.runtime.services import relay

HERE = "/job:localhost/replica:0/task:0/device:CPU:0"
THERE = "/job:worker/replica:0/task:0"


def is_there(tensor: Any) -> bool:
    try:
        return bool(tensor.device.startswith(THERE))
    except ValueError:  # the op that was to make it has failed there
        return True


class Lender:
    def __init__(self, access: dict[str, Any]) -> None:
        self.relay_url: str = access["relay"]
        self.socket_folder: str = access["folder"]
        self.lends_cpu = not access["gpus"]  # which then stands in for one GPU
        self.gpus: list[dict[str, Any]] = access["gpus"] or [{"device_name": "a remote CPU"}]
        self.default_device = ""  # until it is connected, and if the script hides every GPU
        self.failure: str | None = None  # to connect, which every op is then to raise
        self.settle: Callable[[], None] = lambda: None  # raises if an op has failed unseen
        self._control: socket.socket | None = None
        self._asking = threading.Lock()

    def device(self, gpu: int) -> str:
        return f"{THERE}/device:{'CPU' if self.lends_cpu else 'GPU'}:{gpu}"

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
