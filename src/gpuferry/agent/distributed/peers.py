"""Connections between a job's machines. Each end proves that it knows the job's secret."""

from __future__ import annotations

import hmac
import os
import queue
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import IO, Any, Callable, cast

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.topology import SECRET, Endpoint
from gpuferry.core.rpc.dispatch import Dispatcher
from gpuferry.core.rpc.protocol import CREDIT, Connection
from gpuferry.core.system.errors import LinkLost
from gpuferry.core.system.threads import in_background

DIALLING_S = 5

_USUAL_SILENCE_S = 30
_NONCE_BYTES, _PROOF_BYTES = 16, 32


def secret_of(job: Job) -> bytes:
    return job.secrets()[SECRET].encode()


def silence_s(job: Job) -> float:
    """After how long without a word either end gives the other up."""
    return float(job.plan.variables.get("FERRY_NODE_TIMEOUT", _USUAL_SILENCE_S))


class Peer:
    """Calls in either direction, and a pulse by which silence means trouble."""

    def __init__(self, line: socket.socket, patience_s: float) -> None:
        line.settimeout(None)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        timeval = struct.pack("ll", int(patience_s), int(patience_s % 1 * 1e6))
        line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self.connection = Connection(line.fileno())
        self.fell_silent = False
        self._line = line
        self._patience_s = patience_s
        self._closed = threading.Event()

    def serve(self, dispatcher: Dispatcher | None = None) -> None:
        """Read frames until the connection ends. With a dispatcher, answer calls too."""
        in_background(self._pulse)
        on_open = dispatcher.start_call if dispatcher else None
        with suppress(OSError, ValueError, KeyError):
            self.connection.read_until_closed(cast(IO[bytes], self), on_open)
        self.connection.fail(LinkLost("the connection has ended"))
        self.hang_up()
        self.connection.close_output(self._line.close)

    def call(self, operation: str, **arguments: Any) -> Any:
        with self.connection.open(operation, **arguments) as channel:
            return channel.result()

    def hang_up(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def read(self, size: int) -> bytes:
        try:
            return _receive(self._line, size)
        except BlockingIOError:
            self.fell_silent = True
            raise

    def _pulse(self) -> None:
        while not self._closed.wait(self._patience_s / 10):
            self.connection.write(CREDIT, 0, b"")  # for no call, so it is passed over


def keep_accepting(listener: socket.socket, answer: Callable[[socket.socket], object]) -> None:
    while True:
        try:
            in_background(answer, listener.accept()[0])
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            time.sleep(0.1)


def greet(line: socket.socket, secret: bytes, node: str) -> bool:
    """The node's half of the handshake. It says nothing of itself to a stranger."""
    with suppress(OSError):
        line.settimeout(DIALLING_S)
        line.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs, proof = _receive(line, _NONCE_BYTES), _receive(line, _PROOF_BYTES)
        if hmac.compare_digest(proof, _proof(secret, "caller", node, ours + theirs)):
            line.sendall(_proof(secret, "node", node, ours + theirs))
            return True
    return False


def dial_at(address: str, endpoint: Endpoint, secret: bytes, opening: bytes = b"") -> socket.socket:
    """An address such as docker0's leads to another machine from each, so the node is named."""
    line = socket.create_connection((address, endpoint.port), DIALLING_S)
    try:
        line.sendall(opening)
        theirs, ours = _receive(line, _NONCE_BYTES), os.urandom(_NONCE_BYTES)
        line.sendall(ours + _proof(secret, "caller", endpoint.node, theirs + ours))
        expected = _proof(secret, "node", endpoint.node, theirs + ours)
        if not hmac.compare_digest(_receive(line, _PROOF_BYTES), expected):
            raise ConnectionError(0, "something else answers there")
    except OSError:
        line.close()
        raise
    return line


def dial(endpoint: Endpoint, secret: bytes, patience_s: float, opening: bytes = b"") -> Peer:
    """By whichever of its addresses answers first. `opening` is said before the handshake."""
    answers: queue.SimpleQueue[socket.socket | str] = queue.SimpleQueue()

    def try_one(address: str) -> None:
        try:
            answers.put(dial_at(address, endpoint, secret, opening))
        except OSError as error:
            answers.put(f"{address}: {words_for(error)}")

    for address in endpoint.addresses:
        in_background(try_one, address)
    problems = []
    for _ in endpoint.addresses:
        if isinstance(answer := answers.get(), socket.socket):
            peer = Peer(answer, patience_s)
            in_background(peer.serve)
            return peer
        problems.append(answer)
    raise LinkLost(f"port {endpoint.port} at {', '.join(sorted(problems))}")


def words_for(error: OSError) -> str:
    return (error.strerror or "no answer").lower()


def _proof(secret: bytes, who: str, node: str, nonces: bytes) -> bytes:
    return hmac.digest(secret, f"{who} {node} ".encode() + nonces, "sha256")


def _receive(line: socket.socket, size: int) -> bytes:
    """Fewer only at the end."""
    received = bytearray()
    while len(received) < size and (chunk := line.recv(size - len(received))):
        received += chunk
    return bytes(received)
