"""Forwards a call to another agent, or its bytes to a socket."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from typing import Any

from gpuferry.core.rpc.protocol import Channel, Connection
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.files import CHUNK_BYTES
from gpuferry.core.system.threads import in_background


def relay(channel: Channel, onward: Connection, operation: str, **arguments: Any) -> Any:
    """Make the same call on `onward`, and pass along what either end sends."""
    with onward.open(operation, **arguments) as inner:

        def pass_in() -> None:
            try:
                _copy(channel, inner)
                inner.end()
            except FerryError as error:
                inner.abort(error)

        in_background(pass_in)
        _copy(inner, channel)
        return inner.result()


def _copy(source: Channel, sink: Channel) -> None:
    for item in source:
        if isinstance(item, bytes):
            sink.send_bytes(item)
        else:
            sink.send(item)


def connect(channel: Channel, port: int) -> None:
    with socket.create_connection(("localhost", port)) as peer:
        join(channel, peer)


def join(channel: Channel, peer: socket.socket) -> None:
    """Copy both ways until both have ended. An empty message ends one direction."""

    def send_all() -> None:
        with suppress(FerryError):
            with suppress(OSError):
                while data := peer.recv(CHUNK_BYTES):
                    channel.send_bytes(data)
            channel.send({})

    sender = threading.Thread(target=send_all, daemon=True)
    sender.start()
    try:
        for item in channel:
            if not isinstance(item, bytes):
                break
            peer.sendall(item)
        peer.shutdown(socket.SHUT_WR)
    except (FerryError, OSError):
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)
    sender.join()
