"""A PMI-1 server, through which MPICH's ranks swap addresses during MPI_Init.

MPICH's own launcher would start the ranks by ssh, in one folder and with one log.
"""

import socketserver
import threading
from typing import Dict, Tuple

_CONSTANT_REPLIES = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum appnum=0",
    "get_my_kvsname": "my_kvsname kvsname=ferry",
    "finalize": "finalize_ack",
}


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: Tuple[str, int], nodes: int, ranks_on_each: int) -> None:
        super().__init__(address, _Rank, bind_and_activate=False)
        self._values = {"PMI_process_mapping": f"(vector,(0,{nodes},{ranks_on_each}))"}
        self._barrier = threading.Barrier(nodes * ranks_on_each)
        self.departures = threading.Semaphore(0)

    def outlast_ranks(self) -> None:
        """Wait for every rank to leave. MPICH finalizes at exit, and crashes if nobody answers."""
        for _ in range(self._barrier.parties):
            self.departures.acquire()

    def reply_to(self, request: Dict[str, str]) -> str:
        command = request["cmd"]
        if command == "put":
            self._values[request["key"]] = request["value"]
            return "put_result rc=0"
        if command == "get":
            value = self._values.get(request["key"])
            return "get_result rc=-1" if value is None else f"get_result rc=0 value={value}"
        if command == "barrier_in":
            self._barrier.wait()
            return "barrier_out rc=0"
        if command == "get_universe_size":
            return f"universe_size rc=0 size={self._barrier.parties}"
        return f"{_CONSTANT_REPLIES[command]} rc=0"


class _Rank(socketserver.StreamRequestHandler):
    server: Server

    def handle(self) -> None:
        for line in self.rfile:
            request = dict(word.partition("=")[::2] for word in line.decode().split())
            if request["cmd"] == "abort":
                return
            self.wfile.write(f"cmd={self.server.reply_to(request)}\n".encode())
            if request["cmd"] == "finalize":  # a child of the rank may keep the connection open
                return

    def finish(self) -> None:
        self.server.departures.release()
        super().finish()
