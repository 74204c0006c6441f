"""The three requests of Ignite's thin-client protocol that planning needs.

pyignite would do, but the question comes before there is an environment to install it in.
"""

from __future__ import annotations

import io
import socket
import struct
from typing import Any, NamedTuple, Sequence

_HANDSHAKE, _VERSION, _THIN_CLIENT = 1, (1, 7, 0), 2  # spoken since Ignite 2.9
_SIZE, _PARTITIONS, _ENDPOINTS = 1020, 1101, 5102
_STRING, _BYTES, _NULL = 9, 12, 101  # type codes
_FAILED, _TOPOLOGY_CHANGED = 1, 2  # flags of a reply
_NOT_AUTHENTICATED = 2000
_LONGEST_REPLY = 16 << 20


class Refused(Exception):
    """Ignite refused a request. The message is its own."""


class NotAuthenticated(Refused):
    pass


class Garbled(Exception):
    """What answers does not speak the protocol."""


class Placement(NamedTuple):
    topology: Sequence[int]
    primaries: dict[str, list[int]] | None  # by node; None where Ignite keeps that to itself


class Client:
    def __init__(self, sock: socket.socket, login: Sequence[str]) -> None:
        """Shake hands. `login` is a user and a password, or empty."""
        self._sock = sock
        no_features = struct.pack("<Bi", _BYTES, 0)
        greeting = struct.pack("<B3hB", _HANDSHAKE, *_VERSION, _THIN_CLIENT) + no_features
        reply = self._exchange(greeting + b"".join(map(_string, login)))
        if not reply.take("?"):
            reply.take("3h")
            message = reply.string()
            raise (NotAuthenticated if reply.take("i") == _NOT_AUTHENTICATED else Refused)(message)
        reply.take(f"{reply.take('xi')}x")
        self.node = reply.uuid(is_tagged=True)

    def placement(self, cache: str) -> Placement | None:
        """Return which node has each partition, or None if there is no such cache."""
        reply = self._request(_PARTITIONS, struct.pack("<iI", 1, _cache_id(cache)))
        topology = reply.take("qi")
        if not reply.take("i"):  # groups of caches that are placed alike
            return None
        if not reply.take("?"):
            return Placement(topology, None)
        for _ in range(reply.take("i")):  # each cache's id, and its affinity keys
            reply.take(f"{8 * reply.take('4xi')}x")
        primaries = {}
        for _ in range(reply.take("i")):
            node = reply.uuid(is_tagged=True)
            primaries[node] = sorted(reply.take("i") for _ in range(reply.take("i")))
        return Placement(topology, primaries)

    def addresses(self) -> dict[str, list[str]]:
        """Return the `HOST:PORT` addresses of every server node."""
        reply = self._request(_ENDPOINTS, struct.pack("<qq", -1, -1))
        found = {}
        for _ in range(reply.take("8xi")):
            node, port = reply.uuid(is_tagged=False), reply.take("i")
            found[node] = [f"{reply.string()}:{port}" for _ in range(reply.take("i"))]
        return found

    def rows(self, cache: str) -> int:
        return int(self._request(_SIZE, struct.pack("<IBi", _cache_id(cache), 0, 0)).take("q"))

    def _request(self, operation: int, body: bytes) -> _Reply:
        reply = self._exchange(struct.pack("<hq", operation, 0) + body)
        flags = reply.take("8xh")
        if flags & _TOPOLOGY_CHANGED:
            reply.take("qi")
        if flags & _FAILED:
            reply.take("i")
            raise Refused(reply.string())
        return reply

    def _exchange(self, message: bytes) -> _Reply:
        self._sock.sendall(struct.pack("<i", len(message)) + message)
        with self._sock.makefile("rb") as stream:
            size = _Reply(stream.read(4)).take("i")
            if not 0 < size <= _LONGEST_REPLY:
                raise Garbled
            return _Reply(stream.read(size))


class _Reply:
    def __init__(self, data: bytes) -> None:
        self._data = io.BytesIO(data)

    def take(self, layout: str) -> Any:
        """Read a `struct` layout, and return its one value or a tuple of them."""
        try:
            values = struct.unpack(f"<{layout}", self._data.read(struct.calcsize(f"<{layout}")))
        except struct.error:
            raise Garbled from None
        return values[0] if len(values) == 1 else values

    def string(self) -> str:
        if self.take("B") == _NULL:
            return ""
        return str(self.take(f"{self.take('i')}s"), errors="replace")

    def uuid(self, *, is_tagged: bool) -> str:
        return "{:016x}{:016x}".format(*self.take("xQQ" if is_tagged else "QQ"))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Bi", _STRING, len(data)) + data


def _cache_id(name: str) -> int:
    """Return Java's hash of the name, with 1 in place of 0."""
    value = 0
    for (unit,) in struct.iter_unpack("<H", name.encode("utf-16-le")):
        value = (31 * value + unit) & 0xFFFFFFFF
    return value or 1
