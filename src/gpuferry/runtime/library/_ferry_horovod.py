"""Runs a command as one Horovod rank for each of this worker's GPUs. horovodrun would need ssh."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from importlib import import_module
from typing import Any, List, Tuple


def main(command: List[str]) -> int:
    worker, count = int(os.environ["HOROVOD_CROSS_RANK"]), int(os.environ["HOROVOD_LOCAL_SIZE"])
    rendezvous = (
        os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"],
        int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]),
    )
    has_gloo = import_module("horovod.common.util").gloo_built()
    server = _server(rendezvous, has_gloo) if worker == 0 else None
    if server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    for local in range(count):
        rank = str(worker * count + local)
        variables = dict(os.environ, HOROVOD_RANK=rank, HOROVOD_LOCAL_RANK=str(local))
        with _connect(rendezvous) as connection:  # a rank itself would not wait for the server
            if has_gloo:
                variables.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
            else:
                variables.update(
                    PMI_FD=str(connection.fileno()),
                    PMI_RANK=rank,
                    PMI_SIZE=os.environ["HOROVOD_SIZE"],
                )
            subprocess.Popen(
                command, env=variables, pass_fds=[] if has_gloo else [connection.fileno()]
            )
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


def _server(address: Tuple[str, int], has_gloo: bool) -> Any:
    if has_gloo:
        http = import_module("horovod.runner.http.http_server")
        return http.RendezvousHTTPServer(address, http.RendezvousHandler, False)
    nodes, on_each = int(os.environ["HOROVOD_CROSS_SIZE"]), int(os.environ["HOROVOD_LOCAL_SIZE"])
    return import_module("_ferry_pmi").Server(address, nodes, on_each)


def _connect(address: Tuple[str, int]) -> socket.socket:
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
