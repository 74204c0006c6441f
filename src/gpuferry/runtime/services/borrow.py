"""The host's end of `ferry borrow`: a relay, and TensorFlow's server in a child that ends with it.

The relay has a process of its own because TensorFlow can hold the GIL for long.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys

from . import listening
from .relay import Relay
from .wire import Wire

PATIENCE_S = 30  # longer than the client's time-out, so that the client gives up first


def main(folder: str) -> int:
    ready, tell = os.pipe()
    command = [sys.executable, "-m", f"{__package__}.device", folder, str(tell)]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[tell])
    os.close(tell)
    try:
        with open(ready) as greeting:
            details = greeting.readline()
        if not (details and server.stdin):
            return server.wait() or 1
        wire = Wire(PATIENCE_S)
        relay = Relay(wire, folder)
        os.write(server.stdin.fileno(), f"{relay.url}\n".encode())

        def sever_at_its_end() -> None:
            server.wait()
            relay.sever()

        listening.in_background(sever_at_its_end)
        listening.offer(wire, json.loads(details))
        if relay.run():
            return 0
        is_alive = server.poll() is None
        sys.exit("the client is gone" if is_alive else f"TensorFlow ended with {server.wait()}")
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    listening.unwind_on_term()
    with listening.socket_folder() as private:
        sys.exit(main(private))
