"""The warm process: imports a framework, runs no op, and forks for each job that asks."""

import array
import fcntl
import gc
import json
import os
import select
import socket
import struct
import sys
import time
from typing import Any, Dict, List, Sequence, Tuple

_ferry_ahead, _ferry_forked = __import__("_ferry_ahead"), __import__("_ferry_forked")

_Message = Dict[str, Any]

_TICK_S = 2
_MOST_DESCRIPTORS = 64


def main() -> None:
    variables = dict(os.environ)
    settings = json.loads(os.environ.pop("FERRY_WARMER"))
    if sys.path[0] == "":
        del sys.path[0]
    _ferry_forked.set_name("ferry-warm")
    greeting = {"pid": os.getpid(), "conditions": settings["conditions"]}
    greeting.update(_ferry_ahead.import_ahead(settings["modules"]))
    if greeting["objection"]:
        _start_afresh_to_object(greeting, settings["listener"], variables)
    output = [_take_output(standard) for standard in (1, 2)]
    gc.collect()  # not `freeze`: a job's unclosed files would never be flushed
    _serve_job(_fork_for_each(settings), greeting, variables, output)


def keep_objecting() -> None:
    greeting = json.loads(_take_output(1))
    _ferry_forked.set_name("ferry-warm")
    _send(_fork_for_each(json.loads(os.environ["FERRY_WARMER"])), greeting)


def _start_afresh_to_object(greeting: _Message, listener: int, variables: Dict[str, str]) -> None:
    """Exec a fresh interpreter that only reports why this import cannot be shared.

    That frees all that the import holds, and spares later jobs the attempt.
    """
    os.ftruncate(1, 0)
    os.pwrite(1, json.dumps(greeting).encode(), 0)
    os.closerange(3, listener)
    os.closerange(listener + 1, 1024)
    code = "__import__('_ferry_warmer').keep_objecting()"
    os.execve(sys.executable, [sys.executable, "-c", code], variables)


def _serve_job(
    peer: socket.socket, greeting: _Message, variables: Dict[str, str], output: List[bytes]
) -> None:
    """Receive a job's request. This fork becomes the job's shim, and its child the job."""
    with peer:
        _send(peer, greeting)
        request, received = _receive(peer)
    _renumber(received, request["descriptors"])
    leader = os.fork()
    if leader:
        shim = [*request["shim"], str(leader)]
        os.execve(shim[0], shim, request["shim_variables"])
    _ferry_forked.become_job(request, variables, output)


def _take_output(standard: int) -> bytes:
    """Return what was written to a standard stream's file, and send the stream to /dev/null."""
    sys.stdout.flush()
    output = os.pread(standard, os.fstat(standard).st_size, 0)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), standard)
    return output


def _fork_for_each(settings: _Message) -> socket.socket:
    """Fork for each connection. Return only in a fork, with the socket to the job's supervisor."""
    listener = socket.socket(socket.AF_UNIX, fileno=settings["listener"])
    root, idle_s, busy_at = settings["root"], settings["idle_s"], time.monotonic()
    while time.monotonic() < busy_at + idle_s and all(map(os.path.exists, (root, sys.executable))):
        if select.select([listener], [], [], min(_TICK_S, idle_s))[0]:
            peer = listener.accept()[0]
            if _is_same_user(peer) and os.fork() == 0:
                listener.close()
                return peer
            peer.close()
        if _has_children():
            busy_at = time.monotonic()
    os._exit(0)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())


def _send(peer: socket.socket, message: _Message) -> None:
    try:
        peer.sendall(json.dumps(message).encode() + b"\n")
    except OSError:
        os._exit(0)


def _receive(peer: socket.socket) -> Tuple[_Message, Sequence[int]]:
    received = array.array("i")
    try:
        [(_, _, rights)] = peer.recvmsg(1, socket.CMSG_LEN(_MOST_DESCRIPTORS * 4))[1]
        received.frombytes(rights)
        with peer.makefile("rb") as incoming:
            return json.loads(incoming.readline()), received
    except (OSError, ValueError):  # the supervisor starts the job cold instead
        os._exit(0)


def _renumber(received: Sequence[int], wanted: List[int]) -> None:
    """Give descriptors the numbers that they have in the supervisor."""
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*received, *wanted) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(aside, wanted):
        os.dup2(descriptor, number)
        os.close(descriptor)
