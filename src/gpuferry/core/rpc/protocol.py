"""Calls multiplexed over one pair of byte streams.

A call is a channel. Both ends may send messages and bytes on it, each within a window of credit,
so that a slow transfer holds up neither the reader nor another call. The callee's END carries the
result; an ERROR from either end aborts the call.
"""

from __future__ import annotations

import json
import os
import struct
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from typing import IO, Any, Callable, Iterator, NamedTuple

from gpuferry.core.system.errors import (
    AGAIN,
    ContentChanged,
    FerryError,
    LaneLost,
    LinkLost,
    NoSuchJob,
    NotYet,
)
from gpuferry.core.system.files import CHUNK_BYTES, write_all
from gpuferry.core.system.records import Json

WINDOW_BYTES = 8 * 1024 * 1024
MAX_FRAME_BYTES = 256 * 1024 * 1024

OPEN, MESSAGE, BYTES, DEFLATED, END, ERROR, CREDIT = range(1, 8)
HEADER = struct.Struct("!BII")  # kind, channel, payload length

_ERRORS = {kind.__name__: kind for kind in (ContentChanged, LaneLost, NoSuchJob, NotYet)}


class Frame(NamedTuple):
    kind: int
    number: int  # the channel's number; on a lane, the frame's position within its call
    payload: bytes


def read_frames(stream: IO[bytes]) -> Iterator[Frame]:
    """Yield frames until the stream ends or stops making sense."""
    while len(header := stream.read(HEADER.size)) == HEADER.size:
        kind, number, length = HEADER.unpack(header)
        if not OPEN <= kind <= CREDIT or length > MAX_FRAME_BYTES:
            return
        if len(payload := stream.read(length)) < length:
            return
        yield Frame(kind, number, payload)


def write_frame(output: int, frame: Frame) -> None:
    header = HEADER.pack(frame.kind, frame.number, len(frame.payload))
    written = os.writev(output, [header, frame.payload])
    if written < len(header) + len(frame.payload):
        write_all(output, (header + frame.payload)[written:])


class _Garbled(FerryError):
    def __init__(self) -> None:
        super().__init__("what came over the connection is garbled", AGAIN)


class Connection:
    """One end of a byte stream. It writes frames, and hands those it reads to their channels."""

    def __init__(self, output: int) -> None:
        self._output = output
        self._writing = threading.Lock()
        self._table = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._last_number = 0
        self.failure: FerryError | None = None

    def open(self, operation: str, **arguments: Any) -> Channel:
        with self._table:
            self._last_number += 1
            channel = self._channels[self._last_number] = Channel(self, self._last_number)
            if self.failure:
                channel.fail(self.failure)
        self.write(OPEN, channel.number, _encode({"operation": operation, "arguments": arguments}))
        return channel

    def read_until_closed(
        self, stream: IO[bytes], on_open: Callable[[Channel, str, Json], object] | None = None
    ) -> None:
        """Hand each frame to its channel, until the stream ends or stops making sense."""
        for kind, number, payload in read_frames(stream):
            try:
                if kind == OPEN and on_open:
                    if number in self._channels:  # reusing it would hang the earlier call
                        return
                    call = _object(payload, operation=str, arguments=dict)
                    channel = self._channels[number] = Channel(self, number)
                    on_open(channel, call["operation"], call["arguments"])
                elif receiver := self._channels.get(number):
                    receiver.deliver(kind, payload)
            except _Garbled:
                return

    def fail(self, error: FerryError) -> None:
        """End every call, present and future, with `error`."""
        with self._table:
            self.failure = self.failure or error
            for channel in list(self._channels.values()):
                channel.fail(self.failure)

    def write(self, kind: int, number: int, payload: bytes) -> None:
        # A broken stream is for the reader to report, since only it can learn the cause.
        with self._writing, suppress(OSError):
            if self.failure:
                return
            try:
                write_frame(self._output, Frame(kind, number, payload))
            except KeyboardInterrupt:
                self.failure = LinkLost("a frame was cut short")  # the stream is now unusable
                raise

    def close_output(self, close: Callable[[], None]) -> None:
        """Close the output after `fail`, between frames, so no write hits a reused descriptor."""
        if self._writing.acquire(timeout=1):
            close()
            self._writing.release()

    def find(self, number: int) -> Channel | None:
        return self._channels.get(number)

    def forget(self, channel: Channel) -> None:
        self._channels.pop(channel.number, None)


class Channel:
    """One call, as either the caller or the callee sees it."""

    def __init__(self, connection: Connection, number: int) -> None:
        self.number = number
        self.carried_bytes = 0  # in either direction
        self.connection = connection
        self._changed = threading.Condition()
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._credit = WINDOW_BYTES
        self._consumed = 0
        self._ended = False
        self._result: Any = None
        self._failure: FerryError | None = None
        self._compressor = _Compressor()
        self._to_lanes: Callable[[Frame], None] | None = None
        self._frames_sent = self._frames_received = 0  # CREDIT and ERROR frames are not counted
        self._early: dict[int, Frame] = {}  # frames that arrived out of order on a lane

    @property
    def is_open(self) -> bool:
        return self.connection.find(self.number) is self and not self._failure

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    def abandon(self) -> None:
        """Close the call, and abort it if the other end is still at work on it."""
        if not self._ended and not self._failure:
            self.abort(FerryError("the call was abandoned"))
        self.close()

    def close(self) -> None:
        """Drop any frames that still arrive for this call."""
        self.connection.forget(self)

    def send(self, message: Json) -> None:
        self._send(MESSAGE, _encode(message))

    def send_bytes(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            frame = self._compressor.frame(data[start : start + CHUNK_BYTES])
            began = time.monotonic()
            self._send(*frame)
            self._compressor.waited_for_link(time.monotonic() - began)

    def end(self, result: Any = None) -> None:
        """Say that this end has no more to send."""
        self._write_in_order(END, _encode(result))

    def abort(self, error: FerryError) -> None:
        report = {"kind": type(error).__name__, "message": error.message, "hint": error.hint}
        self.connection.write(ERROR, self.number, _encode(report))
        self.fail(error)

    def __iter__(self) -> Iterator[Json | bytes]:
        """Yield what the other end sends, until its END."""
        while frame := self._take():
            kind, payload = frame
            if kind == MESSAGE:
                yield _object(payload)
            elif kind == DEFLATED:
                yield _inflate(payload)
            else:
                yield payload

    def messages(self) -> Iterator[Json]:
        return (item for item in self if isinstance(item, dict))

    def chunks(self) -> Iterator[bytes]:
        return (item for item in self if isinstance(item, bytes))

    def result(self) -> Any:
        for _ in self:
            pass
        return self._result

    def sleep(self, seconds: float) -> None:
        """Wait, but raise as soon as the call is aborted."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure, seconds)
            if self._failure:
                raise self._failure

    def deliver(self, kind: int, payload: bytes) -> None:
        with self._changed:
            if kind == CREDIT:
                self._credit += int.from_bytes(payload, "big")
            elif kind == ERROR:
                report = _object(payload, kind=str, message=str, hint=(str, type(None)))
                error_type = _ERRORS.get(report["kind"], FerryError)
                self._failure = error_type(report["message"], report.get("hint"))
            else:
                self.deliver_in_order(Frame(kind, self._frames_received, payload))
            self._changed.notify_all()

    def deliver_in_order(self, frame: Frame) -> None:
        """Deliver a frame, numbered by its position in the call, once all earlier ones arrive."""
        with self._changed:
            self._early[frame.number] = frame
            while due := self._early.pop(self._frames_received, None):
                self._frames_received += 1
                if due.kind == END:
                    self._result, self._ended = _decode(due.payload), True
                else:
                    self._inbox.append((due.kind, due.payload))
            self._changed.notify_all()

    def divert(self, to_lanes: Callable[[Frame], None]) -> None:
        """Send on lanes from now on, with more credit, as more data can then be in flight."""
        with self._changed:
            if not self._to_lanes:
                self._to_lanes = to_lanes
                self._credit += WINDOW_BYTES
                self._changed.notify_all()

    def fail(self, error: FerryError) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _send(self, kind: int, payload: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._credit > 0 or self._failure)
            if self._failure:
                raise self._failure
            self._credit -= len(payload)
            self.carried_bytes += len(payload)
        self._write_in_order(kind, payload)

    def _write_in_order(self, kind: int, payload: bytes) -> None:
        with self._changed:
            place, to_lanes = self._frames_sent, self._to_lanes
            self._frames_sent += 1
        if to_lanes:
            to_lanes(Frame(kind, place, payload))
        else:
            self.connection.write(kind, self.number, payload)

    def _take(self) -> tuple[int, bytes] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self._ended or self._failure)
            if not self._inbox:
                if self._ended:
                    return None
                raise self._failure or LinkLost("the call broke off")
            frame = self._inbox.popleft()
            self.carried_bytes += len(frame[1])
        self._consumed += len(frame[1])
        if self._consumed >= WINDOW_BYTES // 8:
            self.connection.write(CREDIT, self.number, self._consumed.to_bytes(4, "big"))
            self._consumed = 0
        return frame


class _Compressor:
    """Compresses chunks that shrink, spending only as much time as was spent waiting for the link.

    So a slow link gets everything compressed, and a fast one is not held back.
    """

    _SAMPLE_BYTES = 2048

    def __init__(self) -> None:
        self._earned_s = 0.05

    def frame(self, chunk: bytes) -> tuple[int, bytes]:
        if self._earned_s <= 0 or len(chunk) < 512:
            return BYTES, chunk
        sample = chunk[-self._SAMPLE_BYTES :]
        if len(zlib.compress(sample, 1)) > 0.85 * len(sample):
            return BYTES, chunk
        began = time.monotonic()
        deflated = zlib.compress(chunk, 1)
        self._earned_s -= time.monotonic() - began
        return DEFLATED, deflated

    def waited_for_link(self, seconds: float) -> None:
        self._earned_s = min(self._earned_s + seconds, 1.0)


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _decode(payload: bytes) -> Any:
    try:
        return json.loads(payload)
    except (ValueError, RecursionError):
        raise _Garbled from None


def _object(payload: bytes, **types: type | tuple[type, ...]) -> Json:
    """Decode a JSON object, and check that it has fields of these types."""
    value = _decode(payload)
    if isinstance(value, dict) and all(isinstance(value.get(k), t) for k, t in types.items()):
        return value
    raise _Garbled


def _inflate(payload: bytes) -> bytes:
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        chunk = inflater.decompress(payload, CHUNK_BYTES)
        if inflater.eof:  # otherwise the frame is truncated, or larger than any sender makes
            return chunk
    raise _Garbled
