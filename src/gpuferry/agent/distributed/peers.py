"""TCP connections between a job's machines. Each end proves that it knows the job's secret."""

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
from gpuferry.core.system.errors import LinkLost, NoSuchJob
from gpuferry.core.system.threads import in_background

DIALLING_S = 5
VOUCHED_S = 3  # how long a node's report that a connection is the job's stays valid

_USUAL_SILENCE_S = 30
_NONCE_BYTES, _PROOF_BYTES = 16, 32


def secret_of(job: Job) -> bytes:
    if secret := job.secrets.variables().get(SECRET):
        return secret.encode()
    raise NoSuchJob(f"job {job.id} has ended")  # a job's secrets are deleted when it ends


def silence_s(job: Job) -> float:
    """Return how long a peer may be silent before it counts as lost."""
    return float(job.plan.variables.get("FERRY_NODE_TIMEOUT", _USUAL_SILENCE_S))


class Peer:
    """An authenticated connection, with heartbeats so that silence means a failure."""

    def __init__(self, sock: socket.socket, timeout_s: float) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        timeval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self.connection = Connection(sock.fileno())
        self.fell_silent = False
        self._sock = sock
        self._timeout_s = timeout_s
        self._closed = threading.Event()

    def serve(self, dispatcher: Dispatcher | None = None) -> None:
        """Read frames until the connection ends. With a dispatcher, answer calls too."""
        in_background(self._send_heartbeats)
        on_open = dispatcher.start_call if dispatcher else None
        with suppress(OSError, ValueError, KeyError):
            self.connection.read_until_closed(cast(IO[bytes], self), on_open)
        self.connection.fail(LinkLost("the connection has ended"))
        self.hang_up()
        self.connection.close_output(self._sock.close)

    def call(self, operation: str, **arguments: Any) -> Any:
        with self.connection.open(operation, **arguments) as channel:
            return channel.result()

    @property
    def ends(self) -> tuple[list[Any], list[Any]]:
        """The address and port of this end and of the other, as this machine sees them."""
        return list(self._sock.getsockname()), list(self._sock.getpeername())

    def hang_up(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def read(self, size: int) -> bytes:
        try:
            return _receive(self._sock, size)
        except BlockingIOError:
            self.fell_silent = True
            raise

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._timeout_s / 10):
            self.connection.write(CREDIT, 0, b"")  # no call uses channel 0, so the frame is ignored


def accept_calls(
    listener: socket.socket,
    secret: bytes,
    node: str,
    timeout_s: float,
    serve: Callable[[Peer], None],
) -> None:
    """In the background, pass each caller that knows the secret to `serve`, in its own thread."""

    def answer(sock: socket.socket) -> None:
        if authenticate(sock, secret, node):
            serve(Peer(sock, timeout_s))
        else:
            sock.close()

    def keep_accepting() -> None:
        while True:
            try:
                in_background(answer, listener.accept()[0])
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.1)

    in_background(keep_accepting)


def authenticate(sock: socket.socket, secret: bytes, node: str) -> bool:
    """Do the listener's half of the handshake, which reveals nothing to a stranger."""
    with suppress(OSError):
        sock.settimeout(DIALLING_S)
        sock.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs, proof = _receive(sock, _NONCE_BYTES), _receive(sock, _PROOF_BYTES)
        if hmac.compare_digest(proof, _proof(secret, "caller", node, ours + theirs)):
            sock.sendall(_proof(secret, "node", node, ours + theirs))
            return True
    return False


def dial_at(address: str, endpoint: Endpoint, secret: bytes, opening: bytes = b"") -> socket.socket:
    """Connect, and check that it is this node: docker0's address, say, exists on many machines."""
    sock = socket.create_connection((address, endpoint.port), DIALLING_S)
    try:
        sock.sendall(opening)
        theirs, ours = _receive(sock, _NONCE_BYTES), os.urandom(_NONCE_BYTES)
        sock.sendall(ours + _proof(secret, "caller", endpoint.node, theirs + ours))
        expected = _proof(secret, "node", endpoint.node, theirs + ours)
        if not hmac.compare_digest(_receive(sock, _PROOF_BYTES), expected):
            raise ConnectionError(0, "something else answers there")
    except OSError:
        sock.close()
        raise
    return sock


def dial(endpoint: Endpoint, secret: bytes, timeout_s: float, opening: bytes = b"") -> Peer:
    """Connect to whichever address answers first. `opening` is sent before the handshake."""
    answers: queue.SimpleQueue[socket.socket | str] = queue.SimpleQueue()

    def try_one(address: str) -> None:
        try:
            answers.put(dial_at(address, endpoint, secret, opening))
        except OSError as error:
            answers.put(f"{address}: {describe_error(error)}")

    for address in endpoint.addresses:
        in_background(try_one, address)
    problems = []
    for _ in endpoint.addresses:
        if isinstance(answer := answers.get(), socket.socket):
            peer = Peer(answer, timeout_s)
            in_background(peer.serve)
            return peer
        problems.append(answer)
    raise LinkLost(f"port {endpoint.port} at {', '.join(sorted(problems))}")


def describe_error(error: OSError) -> str:
    return (error.strerror or "no answer").lower()


def _proof(secret: bytes, who: str, node: str, nonces: bytes) -> bytes:
    return hmac.digest(secret, f"{who} {node} ".encode() + nonces, "sha256")


def _receive(sock: socket.socket, size: int) -> bytes:
    """Read `size` bytes, or fewer if the stream ends."""
    received = bytearray()
    while len(received) < size and (chunk := sock.recv(size - len(received))):
        received += chunk
    return bytes(received)
