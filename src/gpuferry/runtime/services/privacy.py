"""Moves a TensorFlow server from its port to a private unix socket, for `ferry borrow`.

The server starts behind a gate that admits nobody. Once it is up, its listening descriptor is made
to mean the unix socket, and the port closes.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import socket
import struct
from contextlib import contextmanager, suppress
from typing import Iterator

from . import gates, listening

_EPOLL_CTL_ADD = 1
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")


def use_relay(url: str) -> None:
    """Route gRPC through the relay. Call this before gRPC makes its channels.

    Without GRPC_FAIL_FAST, a call to a dead peer would wait for ever.
    """
    exempt = os.environ.get("no_grpc_proxy") or "localhost,127.0.0.1"  # noqa: SIM112
    os.environ.update(grpc_proxy=url, no_grpc_proxy=exempt, GRPC_FAIL_FAST="true")


@contextmanager
def private_port(path: str) -> Iterator[int]:
    """Yield a port for a server started in the block. Afterwards the server is only at `path`."""
    os.environ["TF_GRPC_REUSE_PORT"] = "true"
    with gates.build() as gate:
        try:
            yield gate.getsockname()[1]
        finally:
            _move_listeners(gate, path)


def _move_listeners(gate: socket.socket, path: str) -> None:
    port, is_exposed = gate.getsockname()[1], False
    with listening.listen(path) as private:
        private.setblocking(False)
        for descriptor in _descriptors_on(port) - {gate.fileno()}:
            with socket.socket(fileno=os.dup(descriptor)) as old:
                is_listener = old.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                is_exposed |= not is_listener or old.getsockname() != gate.getsockname()
                if is_listener:
                    _replace(descriptor, private.fileno())
                old.shutdown(socket.SHUT_RDWR)
    if is_exposed:
        raise gates.Exposed("this TensorFlow does not listen in the way that ferry knows")


def _descriptors_on(port: int) -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
        # Call libc, since a Python socket object would change the descriptor's blocking mode.
        ctypes.CDLL(None).getsockname(descriptor, address, ctypes.byref(size))
        is_internet = struct.unpack_from("H", address)[0] in (socket.AF_INET, socket.AF_INET6)
        if is_internet and struct.unpack_from("!H", address, 2)[0] == port:
            found.add(descriptor)
    return found


def _replace(descriptor: int, by: int) -> None:
    """Point a descriptor at another socket, and add its epoll watches again for that socket."""
    watches = []
    for epoll in os.listdir("/proc/self/fdinfo"):
        with suppress(OSError), open(f"/proc/self/fdinfo/{epoll}") as info:
            found = re.findall(rf"tfd:\s+{descriptor} events:\s+(\w+) data:\s+(\w+)", info.read())
            watches += [(int(epoll), int(events, 16), int(data, 16)) for events, data in found]
    os.dup2(by, descriptor, inheritable=False)
    for epoll_descriptor, *event in watches:
        packed = _EPOLL_EVENT.pack(*event)
        ctypes.CDLL(None).epoll_ctl(epoll_descriptor, _EPOLL_CTL_ADD, descriptor, packed)
