"""The warmer: imports a framework, runs no op, and forks for each job that asks."""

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
    order = json.loads(os.environ.pop("FERRY_WARMER"))
    if sys.path[0] == "":
        del sys.path[0]
    _ferry_forked.set_name("ferry-warm")
    greeting = {"pid": os.getpid(), "conditions": order["conditions"]}
    greeting.update(_ferry_ahead.import_ahead(order["modules"]))
    if greeting["objection"]:
        _start_afresh_to_object(greeting, order["listener"], variables)
    said = [_take_output(standard) for standard in (1, 2)]
    gc.collect()  # not `freeze`: a job's unclosed files would never be flushed
    _serve_job(_fork_for_each(order), greeting, variables, said)


def keep_objecting() -> None:
    greeting = json.loads(_take_output(1))
    _ferry_forked.set_name("ferry-warm")
    _say(_fork_for_each(json.loads(os.environ["FERRY_WARMER"])), greeting)


def _start_afresh_to_object(greeting: _Message, listener: int, variables: Dict[str, str]) -> None:
    """That lets go of all that the import holds, and spares later jobs the attempt."""
    os.ftruncate(1, 0)
    os.pwrite(1, json.dumps(greeting).encode(), 0)
    os.closerange(3, listener)
    os.closerange(listener + 1, 1024)
    code = "__import__('_ferry_warmer').keep_objecting()"
    os.execve(sys.executable, [sys.executable, "-c", code], variables)


def _serve_job(
    line: socket.socket, greeting: _Message, variables: Dict[str, str], said: List[bytes]
) -> None:
    """This fork becomes the keeper, and its child the job."""
    with line:
        _say(line, greeting)
        request, received = _receive(line)
    _renumber(received, request["descriptors"])
    leader = os.fork()
    if leader:
        shim = [*request["shim"], str(leader)]
        os.execve(shim[0], shim, request["shim_variables"])
    _ferry_forked.become_job(request, variables, said)


def _take_output(standard: int) -> bytes:
    """What is in the file behind a standard stream, which then leads nowhere."""
    sys.stdout.flush()
    said = os.pread(standard, os.fstat(standard).st_size, 0)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), standard)
    return said


def _fork_for_each(order: _Message) -> socket.socket:
    """Returns only in a fork, with the line to its job's supervisor."""
    listener = socket.socket(socket.AF_UNIX, fileno=order["listener"])
    root, idle_s, busy_at = order["root"], order["idle_s"], time.monotonic()
    while time.monotonic() < busy_at + idle_s and all(map(os.path.exists, (root, sys.executable))):
        if select.select([listener], [], [], min(_TICK_S, idle_s))[0]:
            line = listener.accept()[0]
            if _is_same_user(line) and os.fork() == 0:
                listener.close()
                return line
            line.close()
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


def _is_same_user(line: socket.socket) -> bool:
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())


def _say(line: socket.socket, message: _Message) -> None:
    try:
        line.sendall(json.dumps(message).encode() + b"\n")
    except OSError:
        os._exit(0)


def _receive(line: socket.socket) -> Tuple[_Message, Sequence[int]]:
    received = array.array("i")
    try:
        [(_, _, rights)] = line.recvmsg(1, socket.CMSG_LEN(_MOST_DESCRIPTORS * 4))[1]
        received.frombytes(rights)
        with line.makefile("rb") as incoming:
            return json.loads(incoming.readline()), received
    except (OSError, ValueError):  # the job starts cold after all
        os._exit(0)


def _renumber(received: Sequence[int], wanted: List[int]) -> None:
    """Give descriptors the numbers that they have in the supervisor."""
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*received, *wanted) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(aside, wanted):
        os.dup2(descriptor, number)
        os.close(descriptor)
