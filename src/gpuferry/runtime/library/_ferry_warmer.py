"""The warmer: imports a framework, runs no op, and forks for each job that asks."""

import array
import fcntl
import gc
import json
import os
import select
import signal
import socket
import struct
import sys
import time
from typing import Any, Dict, List, Optional, Sequence, Set

_ferry_forked = __import__("_ferry_forked")

_LONGEST_IMPORT_S = 900
_TICK_S = 2
_MOST_DESCRIPTORS = 64


class _Spy:
    """An importer that finds nothing, and remembers what was looked for."""

    def __init__(self) -> None:
        self.names: Set[str] = set()

    def find_spec(self, name: str, *_: Any) -> None:
        self.names.add(name)


def main() -> None:
    order = json.loads(os.environ.pop("FERRY_WARMER"))
    listener = socket.socket(socket.AF_UNIX, fileno=order["listener"])
    listener.set_inheritable(False)
    if sys.path[0] == "":
        del sys.path[0]
    _ferry_forked.set_name("ferry-warm")
    variables, spy = dict(os.environ), _Spy()
    objection = _import(order["modules"], spy)
    if objection:
        _say(listener.accept()[0], {"objection": objection})
        os._exit(0)
    said = [_take_output(standard) for standard in (1, 2)]
    greeting = {
        "pid": os.getpid(),
        "conditions": order["conditions"],
        "looked_up": sorted({name.partition(".")[0] for name in (*spy.names, *sys.modules)}),
        "stamps": {path: _stamp(path) for path in _files_read()},
    }
    getattr(gc, "freeze", gc.collect)()  # or collecting would copy the pages that forks share
    with _fork_for_each(listener, order["root"], order["idle_s"]) as line:
        _say(line, greeting)
        request, received = _receive(line)
    _renumber(received, request["descriptors"])
    leader = os.fork()
    if leader:
        keeper = [*request["keeper"], str(leader)]
        os.execve(keeper[0], keeper, request["keeper_variables"])
    _ferry_forked.become_job(request, variables, said)


def _import(modules: Sequence[str], spy: Any) -> Optional[str]:
    """Returns what speaks against forking afterwards."""
    before = _open_files()
    signal.alarm(_LONGEST_IMPORT_S)
    sys.meta_path.insert(0, spy)
    for module in modules:
        try:
            __import__(module)
        except BaseException as error:
            return f"importing {module} failed with {type(error).__name__}"
    sys.meta_path.remove(spy)
    signal.alarm(0)
    # A pool that knows of forks, such as OpenBLAS's, ends its threads at the first.
    os.waitpid(os.fork() or os._exit(0), 0)
    opened = sorted(_open_files() - before)
    if opened:  # which is also how the use of a GPU shows
        return f"the import leaves {opened[0]} open, which jobs would share"
    if len(os.listdir("/proc/self/task")) > 1:
        return "the import starts threads, which a fork would lack"
    return None


def _open_files() -> Set[str]:
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return {os.readlink(link) for link in links if os.path.lexists(link)}


def _take_output(standard: int) -> bytes:
    """What the import printed, for each job to print again."""
    sys.stdout.flush()
    said = os.pread(standard, os.fstat(standard).st_size, 0)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), standard)
    return said


def _files_read() -> Set[str]:
    # Past `getattr`, which would make a lazy module load.
    spaces = (
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if issubclass(type(module), type(sys))
    )
    settings = [
        os.path.join(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json"),
        os.path.join(os.environ.get("MPLCONFIGDIR", "~/.config/matplotlib"), "matplotlibrc"),
    ]
    paths = [*(space.get("__file__") for space in spaces), *sys.path, *settings]
    return {os.path.expanduser(path) for path in paths if isinstance(path, str) and path}


def _stamp(path: str) -> Optional[int]:
    try:
        # A folder's changes with each `__pycache__` made in it; that costs one needless import.
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def _fork_for_each(listener: socket.socket, root: str, idle_s: float) -> socket.socket:
    """Returns only in a fork, with the line to its job's supervisor."""
    busy_at = time.monotonic()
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


def _say(line: socket.socket, message: Dict[str, Any]) -> None:
    try:
        line.sendall(json.dumps(message).encode() + b"\n")
    except OSError:
        os._exit(0)


def _receive(line: socket.socket) -> "tuple[Dict[str, Any], Sequence[int]]":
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
