"""Carrying a user's input to a job: from an agent, through a local socket, to the keeper."""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from typing import NamedTuple, Sequence

from gpuferry.agent.run.streams import Streams
from gpuferry.core.system.processes import is_same_user

MAX_BYTES = 64 * 1024
# Long enough to reconnect, short enough that a prompt nobody sees soon frees its GPU.
ABSENCE_S = 60


class Input(NamedTuple):
    """Sent until it is accepted; also with no bytes, to show that someone is still there."""

    sender: str
    sequence: int
    ends: bool = False
    size: Sequence[int] | None = None


def deliver(address: str, header: Input, data: bytes) -> bool:
    """False if the job has not yet read what it was sent before, or is not there to ask."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as keeper:
        keeper.settimeout(5)
        try:
            keeper.connect(f"\0{address}")
            if not is_same_user(keeper):
                return False
            keeper.send(json.dumps(header).encode() + b"\n" + data)
            return keeper.recv(1) == b"y"
        except OSError:
            return False


class Keyboard:
    """The keeper's side. Its socket is abstract, so nothing is left behind or put on NFS."""

    def __init__(self, streams: Streams) -> None:
        self.address = f"gpuferry-{os.urandom(12).hex()}"
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(f"\0{self.address}")
        self.listener.listen()
        self._streams = streams
        self._unread = b""
        self._last_sequence: dict[str, int] = {}
        self._present_until = time.monotonic() + ABSENCE_S

    @property
    def blocked_on(self) -> list[int]:
        return [self._streams.input] if self._unread and self._streams.input is not None else []

    def accept(self) -> None:
        with suppress(OSError, ValueError, TypeError), self.listener.accept()[0] as agent:
            if is_same_user(agent):
                agent.settimeout(1)
                header, _, data = agent.recv(2 * MAX_BYTES).partition(b"\n")
                agent.send(b"y" if self._take(Input(*json.loads(header)), data) else b"n")

    def feed(self) -> None:
        """Pass on what the job will take, or end-of-file if nobody is there."""
        if self._streams.input is None:
            self._unread = b""
        elif self._unread:
            with suppress(BlockingIOError):
                self._unread = self._unread[os.write(self._streams.input, self._unread) :]
        if not self._unread and time.monotonic() >= self._present_until:
            self._streams.end_input()

    def _take(self, header: Input, data: bytes) -> bool:
        if time.monotonic() >= self._present_until:
            self._streams.discard_input()  # an end-of-file that the job has not read
        self._present_until = time.monotonic() + ABSENCE_S
        if header.size:
            self._streams.resize(header.size)
        if header.sequence > self._last_sequence.get(header.sender, -1):
            if data and self._unread:
                return False
            self._last_sequence[header.sender] = header.sequence
            self._unread += data
        if header.ends:
            self._present_until = 0
        return True
