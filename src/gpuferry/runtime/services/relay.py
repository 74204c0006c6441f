"""Carries gRPC's connections over a wire, in both directions.

gRPC dials only TCP, but it can use a proxy. This proxy requires a password, and connects each host
name that begins with `ferry-` to the socket of that name in the other end's private folder.
"""

from __future__ import annotations

import base64
import hmac
import itertools
import os
import re
import secrets
import socket
import struct
from contextlib import suppress

from .listening import in_background
from .wire import Wire, WireDead, hang_up

WORKER, CLIENT, CONTROL = "ferry-worker", "ferry-client", "ferry-control"

_OPEN, _DATA, _CLOSE, _GOODBYE = range(4)
_HEADER = struct.Struct("!Bq")  # kind, stream: positive if the sender opened it
_CHUNK_BYTES = 200 * 1024
# A frame's header is its length (3 bytes), type, flags and stream (4 bytes). See RFC 9113.
_HTTP2_EMPTY_SETTINGS = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_HEADERS = 1
_HTTP2_PREFACE_BYTES = 24


class Relay:
    """One end's HTTP proxy, which multiplexes the connections that it accepts onto the wire."""

    def __init__(self, wire: Wire, folder: str) -> None:
        self._wire = wire
        self._folder = folder
        self._streams: dict[int, socket.socket] = {}
        self._numbers = itertools.count(1)
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self._login = f"ferry:{secrets.token_hex(16)}"
        self.url = f"http://{self._login}@127.0.0.1:{self._listener.getsockname()[1]}"
        in_background(self._accept)

    def run(self) -> bool:
        """Relay until the other end leaves. Return True if it said goodbye first."""
        try:
            for message in iter(self._wire.receive, None):
                kind, number = _HEADER.unpack_from(message)
                if kind == _GOODBYE:
                    break
                self._take(kind, -number, message[_HEADER.size :])
            return True
        except WireDead:
            return False
        finally:
            self.sever()

    def say_goodbye(self) -> None:
        self._send(_GOODBYE, 0)

    def sever(self) -> None:
        """Close the wire and every stream, so that whatever waits for an answer fails."""
        self._wire.close()
        for stream in list(self._streams.values()):
            hang_up(stream)

    def _take(self, kind: int, number: int, data: bytes) -> None:
        try:
            if kind == _OPEN:
                stream = self._streams[number] = socket.socket(socket.AF_UNIX)
                try:
                    stream.connect(os.path.join(self._folder, os.path.basename(data.decode())))
                finally:
                    in_background(self._pump, number, stream)
            elif kind == _DATA:
                self._streams[number].sendall(data)
            else:
                hang_up(self._streams[number])
        except (OSError, KeyError):  # the stream's `_pump` tells the other end that it has closed
            return

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        with suppress(WireDead):
            self._wire.send(_HEADER.pack(kind, number) + data)

    def _pump(self, number: int, stream: socket.socket) -> None:
        with stream:
            with suppress(OSError):
                for data in iter(lambda: stream.recv(_CHUNK_BYTES), b""):
                    self._send(_DATA, number, data)
            del self._streams[number]
        self._send(_CLOSE, number)

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                in_background(self._admit, self._listener.accept()[0])

    def _admit(self, peer: socket.socket) -> None:
        with peer, suppress(OSError):
            peer.settimeout(5)
            head = _read_head(peer)
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            place = re.match(rb"CONNECT (\S+):(\d{1,5}) ", head)
            login = re.search(rb"(?i)\nproxy-authorization: basic (\S+)", head)
            expected = base64.b64encode(self._login.encode())
            if not (place and login and hmac.compare_digest(login[1], expected)):
                peer.sendall(b"HTTP/1.0 407 Proxy Authentication Required\r\n\r\n")
            elif not place[1].startswith(b"ferry-"):  # the script's own use of gRPC
                _pass_through(peer, (place[1].decode().strip("[]"), int(place[2])))
            elif not self._wire.is_dead:
                number = next(self._numbers)
                self._streams[number] = peer
                peer.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                self._send(_OPEN, number, place[1])
                self._pump(number, peer)
            elif place[1].decode() != CONTROL:
                _fail_next_call(peer)


def dial(url: str, name: str) -> socket.socket:
    """Connect as gRPC would, by way of the relay at `url`."""
    login, _, address = url[len("http://") :].partition("@")
    host, _, port = address.partition(":")
    stream = socket.create_connection((host, int(port)))
    credentials = base64.b64encode(login.encode()).decode()
    head = f"CONNECT {name}:1 HTTP/1.0\r\nProxy-Authorization: Basic {credentials}\r\n\r\n"
    stream.sendall(head.encode())
    _read_head(stream)
    return stream


def _read_head(peer: socket.socket) -> bytes:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = peer.recv(1)
        if not byte or len(head) > 4096:
            raise ConnectionResetError
        head += byte
    return head


def _fail_next_call(peer: socket.socket) -> None:
    """Act as an HTTP/2 server until gRPC begins a call, and return so that the call fails.

    Refusing the connection is not enough: TensorFlow's stream of ops would wait for ever.
    """
    peer.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + _HTTP2_EMPTY_SETTINGS)
    with peer.makefile("rb") as frames:
        frames.read(_HTTP2_PREFACE_BYTES)
        while True:
            header = frames.read(9)
            if len(header) < 9 or header[3] == _HTTP2_HEADERS:
                return
            frames.read(int.from_bytes(header[:3], "big"))


def _pass_through(peer: socket.socket, address: tuple[str, int]) -> None:
    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            for data in iter(lambda: source.recv(_CHUNK_BYTES), b""):
                sink.sendall(data)
        hang_up(sink)

    with socket.create_connection(address) as server:
        peer.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        backwards = in_background(copy, server, peer)
        copy(peer, server)
        backwards.join()
