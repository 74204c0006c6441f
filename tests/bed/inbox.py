"""A server that records what is posted to it, on loopback or in a network namespace."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Inbox:
    def __init__(self, lab, enter=(), address="127.0.0.1"):
        """`enter` are words that go before its command."""
        self._log = lab.folder / "inbox"
        self._log.touch()
        command = [*enter, sys.executable, __file__, self._log, address]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = f"http://{address}:{self._server.stdout.readline().strip()}/secret-topic"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._server:
            self._server.kill()

    @property
    def posts(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with open(sys.argv[1], "ab") as log:
            log.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\n")
        self.send_response({"gone": 404, "moved": 301}.get(self.path.rpartition("/")[2], 204))
        self.send_header("Location", "/")
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with HTTPServer((sys.argv[2], 0), _Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
