"""Delivers messages once and in order, over one connection after another.

Each end keeps what it has sent until the other has taken it, and sends that again on a new
connection. Both send a heartbeat every second, so silence means that the other is gone.
"""

from __future__ import annotations

import struct
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from typing import Protocol

    class Carrier(Protocol):
        """A socket, or the like."""

        def sendall(self, __data: bytes) -> None: ...
        def recv(self, __size: int) -> bytes: ...
        def shutdown(self, __how: int) -> None: ...


_HEADER = struct.Struct("!QQ?I")  # piece's number or 0, pieces taken, more follows, length
_PIECE_BYTES = 256 * 1024
_HEARTBEAT_S = 1
_TICK_S = 0.25
_BOTH_WAYS = 2


class WireDead(Exception):
    """The wire was closed, or the other end has been silent for too long."""


class Wire:
    """One end of a message channel that survives reconnection."""

    def __init__(self, patience_s: float, window_bytes: int = 16 * 1024 * 1024) -> None:
        self.backlog_bytes = 0  # sent, and not yet taken
        self._patience_s = patience_s
        self._window_bytes = window_bytes
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._carrier: Carrier | None = None
        self._outbox: deque[tuple[bool, bytes]] = deque()
        self._inbox: deque[tuple[bool, bytes]] = deque()
        self._acknowledged = self._arrived = self._taken = self._unacknowledged_bytes = 0
        self._half_message: list[bytes] = []
        self._heard_at = time.monotonic()
        self._is_closed = False

    @property
    def silence_s(self) -> float:
        return time.monotonic() - self._heard_at

    @property
    def is_dead(self) -> bool:
        self._is_closed |= self.silence_s > self._patience_s
        return self._is_closed

    def carry(self, carrier: Carrier) -> None:
        """Use this connection in place of any other. Returns when it has broken."""
        self._switch(carrier)
        threading.Thread(target=self._write, args=[carrier], daemon=True).start()
        with suppress(OSError):
            self._read(carrier)
        with self._changed:
            if self._carrier is carrier:
                self._switch(None)

    def send(self, message: bytes) -> None:
        with self._sending, self._changed:
            for start in range(0, len(message) or 1, _PIECE_BYTES):
                self._wait(lambda: self.backlog_bytes < self._window_bytes)
                piece = message[start : start + _PIECE_BYTES]
                self._outbox.append((start + _PIECE_BYTES < len(message), piece))
                self.backlog_bytes += len(piece)
                self._changed.notify_all()

    def receive(self, timeout_s: float = float("inf")) -> bytes | None:
        """Return the next message, or None on a time-out. Only one thread may call this."""
        with self._changed:
            while self._wait(lambda: self._inbox, timeout_s):
                more_follows, piece = self._inbox.popleft()
                self._half_message.append(piece)
                self._taken += 1
                self._unacknowledged_bytes += len(piece)
                if self._should_acknowledge():
                    self._changed.notify_all()
                if not more_follows:
                    pieces, self._half_message = self._half_message, []
                    return b"".join(pieces)
        return None

    def drain(self, timeout_s: float) -> None:
        """Wait until the other end has taken everything, or is gone."""
        with self._changed, suppress(WireDead):
            self._wait(lambda: not self._outbox, timeout_s)

    def close(self) -> None:
        """Close the wire. What has already arrived can still be received."""
        self._is_closed = True
        self._switch(None)

    def _switch(self, carrier: Carrier | None) -> None:
        with self._changed:
            earlier, self._carrier = self._carrier, carrier
            self._changed.notify_all()
        if earlier:  # hang up in a thread, since that may block behind a write
            threading.Thread(target=hang_up, args=[earlier], daemon=True).start()

    def _wait(self, is_ready: Callable[[], object], timeout_s: float = float("inf")) -> bool:
        deadline = time.monotonic() + timeout_s
        while not is_ready():
            if self.is_dead:
                raise WireDead
            if time.monotonic() >= deadline:
                return False
            self._changed.wait(min(_TICK_S, timeout_s))
        return True

    def _should_acknowledge(self) -> bool:
        return self._unacknowledged_bytes >= _PIECE_BYTES // 16

    def _write(self, carrier: Carrier) -> None:
        written = 0

        def unwritten() -> range:
            return range(max(written - self._acknowledged, 0), len(self._outbox))

        with suppress(OSError):
            while True:
                with self._changed:
                    if self._carrier is not carrier or self._is_closed:
                        return
                    frames = []
                    for place in unwritten()[:16]:
                        written, (more, piece) = self._acknowledged + place + 1, self._outbox[place]
                        frames += [_HEADER.pack(written, self._taken, more, len(piece)), piece]
                    data = b"".join(frames) or _HEADER.pack(0, self._taken, False, 0)
                    self._unacknowledged_bytes = 0
                carrier.sendall(data)
                with self._changed:
                    self._changed.wait_for(
                        lambda: (
                            unwritten()
                            or self._should_acknowledge()
                            or self._carrier is not carrier
                        ),
                        _HEARTBEAT_S,
                    )

    def _read(self, carrier: Carrier) -> None:
        buffer = bytearray()
        for data in iter(lambda: carrier.recv(_PIECE_BYTES), b""):
            self._heard_at = time.monotonic()
            buffer += data
            while len(buffer) >= _HEADER.size:
                number, taken, more_follows, length = _HEADER.unpack_from(buffer)
                end = _HEADER.size + length
                if len(buffer) < end:
                    break
                self._take_in(number, taken, more_follows, bytes(buffer[_HEADER.size : end]))
                del buffer[:end]

    def _take_in(self, number: int, taken: int, more_follows: bool, piece: bytes) -> None:
        with self._changed:
            while self._acknowledged < taken:
                self.backlog_bytes -= len(self._outbox.popleft()[1])
                self._acknowledged += 1
            if number == self._arrived + 1:
                self._arrived = number
                self._inbox.append((more_follows, piece))
            self._changed.notify_all()


def hang_up(carrier: Carrier) -> None:
    with suppress(OSError):
        carrier.shutdown(_BOTH_WAYS)
