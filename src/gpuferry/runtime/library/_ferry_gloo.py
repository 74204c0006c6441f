"""The HTTP store through which Horovod's Gloo ranks swap addresses, on each worker's loopback.

Gloo makes a connection for every request, and each would wait a second at a gate. So a worker
answers its own ranks, and keeps the values in the job's PMI server, over one connection.
"""

import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from importlib import import_module
from typing import Any, Dict


class Store(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, pmi: socket.socket) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self._pmi = pmi.makefile("rw")
        self._lock = threading.Lock()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return bool(import_module("_ferry_services.tcp_table").is_from_this_user(request))

    def ask(self, command: str) -> Dict[str, str]:
        with self._lock:
            print(command, file=self._pmi, flush=True)
            return dict(word.partition("=")[::2] for word in self._pmi.readline().split())


class _Request(BaseHTTPRequestHandler):
    server: Store

    def do_GET(self) -> None:
        value = self.server.ask(f"cmd=get key={self.path}").get("value")
        self._answer(404 if value is None else 200, bytes.fromhex(value or ""))

    def do_PUT(self) -> None:
        value = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.ask(f"cmd=put key={self.path} value={value.hex()}")
        self._answer(200)

    def do_DELETE(self) -> None:
        self._answer(200)  # a rank sends DELETE when it is done

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
