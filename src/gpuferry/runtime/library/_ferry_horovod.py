"""Runs a command as one Horovod rank for each of this worker's GPUs. horovodrun would need ssh."""

import os
import signal
import subprocess
import sys
import threading
from importlib import import_module


def _serve_rendezvous() -> None:
    http = import_module("horovod.runner.http.http_server")
    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    server = http.RendezvousHTTPServer((address, port), http.RendezvousHandler, False)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _await_rendezvous() -> None:
    """A rank gives it only a second or two."""
    import socket
    import time

    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((address, int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]))) == 0:
                return
        time.sleep(0.1)


def main(command: "list[str]") -> int:
    worker, count = int(os.environ["HOROVOD_CROSS_RANK"]), int(os.environ["HOROVOD_LOCAL_SIZE"])
    if worker == 0:
        _serve_rendezvous()
    _await_rendezvous()
    ranks = [
        subprocess.Popen(
            command,
            env=dict(os.environ, HOROVOD_RANK=str(worker * count + n), HOROVOD_LOCAL_RANK=str(n)),
        )
        for n in range(count)
    ]
    for number in (signal.SIGINT, signal.SIGTERM):  # the ranks get them too, and may be saving
        signal.signal(number, lambda *_: None)
    for _ in ranks:
        status = os.wait()[1]
        if status:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
