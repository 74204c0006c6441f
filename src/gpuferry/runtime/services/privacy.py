"""Starts a TensorFlow server that nobody else can reach, not even for a moment.

It always listens on every interface, and runs anyone's code. So a decoy takes its port first, and
has the kernel give every connection to the decoy (socket(7), SO_ATTACH_REUSEPORT_CBPF). Once the
server is up, its listening descriptor is made to mean a private unix socket, and the port closes.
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

from . import listening

_SO_ATTACH_REUSEPORT_CBPF = 51
_ALWAYS_THE_FIRST = struct.pack("HBBI", 0x06, 0, 0, 0)  # BPF for `return 0`
_EPOLL_CTL_ADD = 1
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")


class Exposed(Exception):
    """The server could not be made private."""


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
    with _decoy() as decoy:
        try:
            yield decoy.getsockname()[1]
        finally:
            _move_listeners(decoy, path)


def prove_possible() -> None:
    """Raise unless the decoy works. Some kernels and sandboxes accept the option and ignore it."""
    with _decoy() as decoy, _sharing_socket() as rival:
        rival.bind(decoy.getsockname())
        rival.listen()
        decoy.settimeout(2)
        try:
            for _ in range(20):
                with socket.create_connection(("127.0.0.1", decoy.getsockname()[1]), 2):
                    decoy.accept()[0].close()
        except OSError as error:
            raise Exposed(f"its kernel cannot steer connections ({error})") from None


def _sharing_socket() -> socket.socket:
    """Return a socket that can share its port, of the family that gRPC would choose."""
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
        sharing = socket.socket(socket.AF_INET6)
        sharing.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        sharing = socket.socket(socket.AF_INET)
    sharing.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # among one user's sockets only
    return sharing


def _decoy() -> socket.socket:
    if platform.system() != "Linux":
        raise Exposed("that takes Linux")
    decoy = _sharing_socket()
    try:
        decoy.bind(("", 0))
        decoy.listen()
        program = ctypes.create_string_buffer(_ALWAYS_THE_FIRST)
        steering = struct.pack("HP", 1, ctypes.addressof(program))
        decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, steering)
    except OSError as error:
        decoy.close()
        raise Exposed(f"that takes Linux 4.6 or newer ({error.strerror})") from None
    return decoy


def _move_listeners(decoy: socket.socket, path: str) -> None:
    port, is_exposed = decoy.getsockname()[1], False
    with listening.listen(path) as private:
        private.setblocking(False)
        for descriptor in _descriptors_on(port) - {decoy.fileno()}:
            with socket.socket(fileno=os.dup(descriptor)) as old:
                is_listener = old.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                is_exposed |= not is_listener or old.getsockname() != decoy.getsockname()
                if is_listener:
                    _replace(descriptor, private.fileno())
                old.shutdown(socket.SHUT_RDWR)
    if is_exposed:
        raise Exposed("this TensorFlow does not listen in the way that ferry knows")


def _descriptors_on(port: int) -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
        # Not by Python's sockets, which would change whether the descriptor blocks.
        ctypes.CDLL(None).getsockname(descriptor, address, ctypes.byref(size))
        is_internet = struct.unpack_from("H", address)[0] in (socket.AF_INET, socket.AF_INET6)
        if is_internet and struct.unpack_from("!H", address, 2)[0] == port:
            found.add(descriptor)
    return found


def _replace(descriptor: int, by: int) -> None:
    """Point a descriptor at another socket, and renew epoll's watches, which follow sockets."""
    watches = []
    for epoll in os.listdir("/proc/self/fdinfo"):
        with suppress(OSError), open(f"/proc/self/fdinfo/{epoll}") as info:
            found = re.findall(rf"tfd:\s+{descriptor} events:\s+(\w+) data:\s+(\w+)", info.read())
            watches += [(int(epoll), int(events, 16), int(data, 16)) for events, data in found]
    os.dup2(by, descriptor, inheritable=False)
    for epoll_descriptor, *event in watches:
        packed = _EPOLL_EVENT.pack(*event)
        ctypes.CDLL(None).epoll_ctl(epoll_descriptor, _EPOLL_CTL_ADD, descriptor, packed)
