"""Joining a channel to a TCP connection. Both ends of a forwarded port use it."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

from gpuferry.agent.errors import FerryError
from gpuferry.agent.files import CHUNK_BYTES
from gpuferry.agent.protocol import Channel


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
