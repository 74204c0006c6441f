"""Gates, which keep strangers from a server that has no authentication and listens everywhere.

A gate is a socket that takes a port before the server does, and shares it through SO_REUSEPORT.
The kernel asks a small program which of the two gets each new connection (socket(7),
SO_ATTACH_REUSEPORT_CBPF). The program gives the server only the connections that have been
admitted. The gate gets the rest, and ignores their SYNs by demanding the highest TTL (ip(7),
IP_MINTTL). A client that sends that TTL connects to the gate, which never accepts it.

TCP repeats an ignored SYN after a second, so a connection can be admitted after it has begun. From
then on it is an ordinary connection, and nothing of ferry's handles its data.
"""

from __future__ import annotations

import ctypes
import errno
import platform
import select
import socket
import struct
from contextlib import ExitStack
from itertools import groupby
from typing import Iterable, NamedTuple, Sequence

from . import tcp_table

_SO_ATTACH_REUSEPORT_CBPF = 51
_IP_MINTTL, _IPV6_MINHOPCOUNT, _HIGHEST_TTL = 21, 73, 255
_GATE, _SERVER = 0, 1  # indexes among the port's sockets, in the order that they listen
_TRIALS, _TRIAL_S = 16, 2

# Classic BPF. An instruction is its code, two jumps and a value.
_INSTRUCTION = struct.Struct("HBBI")
_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _AND, _IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x54, 0x15, 0x06
_IP_HEADER = 0xFFF00000  # SKF_NET_OFF
_MOST_ADMITTED = 100  # a BPF jump must fit in a byte; the rest get in with a later SYN


class Exposed(Exception):
    """A server cannot be made private."""


class Connection(NamedTuple):
    """The four values by which TCP tells one connection from every other."""

    source: str
    destination: str
    source_port: int
    port: int


def build(port: int = 0) -> socket.socket:
    """Put a gate on a port, or on any free one. It must stay open as long as the server does."""
    while True:
        if port and listeners_on(port):  # the gate has to be the port's first listener
            raise OSError(errno.EADDRINUSE, f"port {port} is in use")
        gate = _listen_as_gate(port)
        if len(listeners_on(gate.getsockname()[1])) <= 1:  # the table can miss the gate's own row
            return gate
        gate.close()  # and look again, since a gate built at the same moment gives way too


def admit(port: int, connections: Iterable[Connection]) -> None:
    """Let these connections, and no others, through a gate that this user has on the port."""
    admitted = sorted(connections)[:_MOST_ADMITTED]
    with listen(port) as member:  # any socket of the port can set the program for all
        while True:
            try:
                return _steer(member, admitted)
            except OSError as error:  # older kernels allow a program only 20 kB
                if error.errno != errno.ENOMEM or not admitted:
                    raise
                del admitted[len(admitted) // 2 :]


def listen(port: int) -> socket.socket:
    """Listen for a server, behind the port's gate."""
    listener = bind(port)
    listener.listen(socket.SOMAXCONN)
    return listener


def bind(port: int, *, is_exclusive: bool = False) -> socket.socket:
    """Bind to a port on every address, so that this user's other sockets can share it.

    With `is_exclusive`, only sockets that set SO_REUSEPORT can bind to the port too.
    """
    sharing = _socket_as_grpc_has_it()
    try:
        sharing.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sharing.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not is_exclusive)
        sharing.bind(("", port))
    except OSError:
        sharing.close()
        raise
    return sharing


def listeners_on(port: int) -> list[tcp_table.Socket]:
    listeners = (each for each in tcp_table.sockets() if each.state == tcp_table.LISTENING)
    return list({each for each in listeners if each.local[1] == port})


def prove_possible() -> None:
    """Raise unless gates work. Some kernels and sandboxes accept the option and ignore it."""
    with ExitStack() as stack:
        gate = stack.enter_context(_listen_as_gate(0))
        port = gate.getsockname()[1]
        stack.enter_context(listen(port))
        *strangers, friend = [stack.enter_context(socket.socket()) for _ in range(_TRIALS + 1)]
        friend.bind(("127.0.0.1", 0))
        _steer(gate, [Connection("127.0.0.1", "127.0.0.1", friend.getsockname()[1], port)])
        for client in (*strangers, friend):
            client.setblocking(False)
            client.connect_ex(("127.0.0.1", port))
        answered = select.poll()
        for client in (*strangers, friend):
            answered.register(client, select.POLLOUT)
        if answered.poll(_TRIAL_S * 1000) != [(friend.fileno(), select.POLLOUT)]:
            raise Exposed("its kernel does not steer connections")


def _listen_as_gate(port: int) -> socket.socket:
    if platform.system() != "Linux":
        raise Exposed("that takes Linux")
    gate = bind(port)
    try:
        gate.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, _HIGHEST_TTL)
        if gate.family == socket.AF_INET6:
            gate.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, _HIGHEST_TTL)
        gate.listen(1)
        _steer(gate, [])
    except OSError as error:
        gate.close()
        if error.errno == errno.EADDRINUSE:
            raise
        raise Exposed(f"that takes Linux 4.6 or newer ({error.strerror})") from None
    return gate


def _socket_as_grpc_has_it() -> socket.socket:
    """Return a socket of the family that gRPC would choose, since sharing a port needs the same."""
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
    except OSError:
        return socket.socket(socket.AF_INET)
    dual = socket.socket(socket.AF_INET6)
    dual.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return dual


def _steer(member: socket.socket, admitted: Sequence[Connection]) -> None:
    instructions = []
    for (source, destination), same_hosts in groupby(admitted, lambda each: each[:2]):
        instructions += _rule(source, destination, [each.source_port for each in same_hosts])
    instructions.append((_RETURN, 0, 0, _GATE))
    program = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*i) for i in instructions))
    reference = struct.pack("HP", len(instructions), ctypes.addressof(program))
    member.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, reference)


def _rule(source: str, destination: str, ports: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """Return instructions that pick the server for a SYN between two hosts from one of `ports`.

    A packet with IP options or extension headers matches no rule.
    """
    family = socket.AF_INET6 if ":" in source else socket.AF_INET
    addresses = socket.inet_pton(family, source) + socket.inet_pton(family, destination)
    # Each check is how to load, from where, a mask, and what must be there.
    if family == socket.AF_INET:
        first, checks = 12, [(_LOAD_BYTE, 0, 0xFF, 0x45)]
    else:
        first, checks = 8, [(_LOAD_BYTE, 0, 0xF0, 0x60), (_LOAD_BYTE, 6, 0xFF, socket.IPPROTO_TCP)]
    for number, [word] in enumerate(struct.iter_unpack("!I", addresses)):
        checks.append((_LOAD_WORD, first + 4 * number, 0xFFFFFFFF, word))

    rule = [(_LOAD_HALF, 0, 0, _IP_HEADER + first + len(addresses))]
    for port in ports:
        rule += [(_IF_EQUAL, 0, 1, port), (_RETURN, 0, 0, _SERVER)]
    # A check that fails skips the rest of the rule.
    for load, offset, mask, value in reversed(checks):
        check = (_IF_EQUAL, 0, len(rule), value)
        rule = [(load, 0, 0, _IP_HEADER + offset), (_AND, 0, 0, mask), check, *rule]
    return rule
