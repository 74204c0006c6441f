"""Lets a service listen, and leaves its address in the attempt's folder for an agent to dial."""

from __future__ import annotations

import json
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
from typing import Any

from .wire import Wire

MAIN = "main"  # the name of the service that is the job's program
_CREDENTIALS = struct.Struct("3i")  # process, user, group


def attempt_path(stream: str) -> str:
    return os.path.join(os.environ["FERRY_ATTEMPT_FOLDER"], stream)


def announce(address: str, details: dict[str, Any], name: str = MAIN) -> None:
    """Publish a service's address, with `details` for each client that dials it."""
    path = attempt_path(f"service-{name}.json")
    with open(os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump({"address": address, "details": details}, file)
    os.replace(f"{path}.tmp", path)


def offer(wire: Wire, details: dict[str, Any], name: str = MAIN) -> Wire:
    """Let the job's owner, and nobody else, connect to the wire."""
    address = f"\0gpuferry-{os.urandom(12).hex()}"
    listener = listen(address)

    def carry(peer: socket.socket) -> None:
        with peer:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                wire.carry(peer)

    def accept() -> None:
        while True:
            in_background(carry, listener.accept()[0])

    in_background(accept)
    announce(address, details, name)
    return wire


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a private folder outside TMPDIR, which may be on NFS or too long for a socket's path."""
    return tempfile.TemporaryDirectory(prefix="ferry-", dir="/tmp")


def in_background(action: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


def unwind_on_term() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def note(text: str) -> None:
    """Show a message from ferry to whoever follows the job."""
    with open(attempt_path("notes"), "a", encoding="utf-8") as notes:
        notes.write(text + "\n")
