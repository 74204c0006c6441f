"""Runs a command as one Horovod rank for each of this worker's GPUs. horovodrun would need ssh."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, Dict, List, Tuple


def main(command: List[str]) -> int:
    worker, count = int(os.environ["HOROVOD_CROSS_RANK"]), int(os.environ["HOROVOD_LOCAL_SIZE"])
    rendezvous = (
        os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"],
        int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]),
    )
    has_gloo = import_module("horovod.common.util").gloo_built()
    server = _serve_pmi(rendezvous) if worker == 0 else None
    # Connect in parallel, since each connection waits at the gate. This is done for the ranks
    # because they would not wait for the server to start.
    connections = list(ThreadPoolExecutor(count).map(_connect, [rendezvous] * count))
    for_gloo = _serve_gloo(connections[0]) if has_gloo else None
    for local, connection in enumerate(connections):
        rank = str(worker * count + local)
        variables = dict(os.environ, HOROVOD_RANK=rank, HOROVOD_LOCAL_RANK=str(local))
        if for_gloo:
            subprocess.Popen(command, env=dict(variables, **for_gloo))
            continue
        with connection:
            descriptor, size = connection.fileno(), os.environ["HOROVOD_SIZE"]
            variables.update(PMI_FD=str(descriptor), PMI_RANK=rank, PMI_SIZE=size)
            subprocess.Popen(command, env=variables, pass_fds=[descriptor])
    for number in (signal.SIGINT, signal.SIGTERM):  # the ranks get them too, and may be saving
        signal.signal(number, lambda *_: None)
    for _ in range(count):
        status = os.wait()[1]
        if status:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    if server and not has_gloo:
        server.outlast_ranks()
    return 0


def refuse_to_train_alone(basics: Any) -> None:
    """Exit if a rank finds itself alone, as under Open MPI without its own launcher."""
    initialize = basics.HorovodBasics.init

    def initialize_and_count(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(self, *arguments, **keywords)
        if self.size() == 1 < int(os.environ["HOROVOD_SIZE"]):
            sys.exit(
                "ferry: this Horovod finds no other rank; it needs Gloo or MPICH, not Open MPI"
            )

    basics.HorovodBasics.init = initialize_and_count


def _serve_pmi(address: Tuple[str, int]) -> Any:
    nodes, on_each = int(os.environ["HOROVOD_CROSS_SIZE"]), int(os.environ["HOROVOD_LOCAL_SIZE"])
    server = import_module("_ferry_pmi").Server(address, nodes, on_each)
    if "FERRY_GATES" in os.environ:
        server.socket = import_module("_ferry_private").listener(address[1])
    else:
        server.server_bind()
        server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _serve_gloo(pmi: socket.socket) -> Dict[str, str]:
    """Start this worker's store, and return the variables that lead its ranks there."""
    store = import_module("_ferry_gloo").Store(pmi)
    threading.Thread(target=store.serve_forever, daemon=True).start()
    return {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": store.server_address[0],
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(store.server_address[1]),
    }


def _connect(address: Tuple[str, int]) -> socket.socket:
    while True:
        try:
            return socket.create_connection(address)
        except (ConnectionRefusedError, TimeoutError):
            time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
