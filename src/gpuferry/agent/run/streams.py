"""An attempt's standard streams, and the way from them to its log files.

A Python job without a terminal writes straight to its logs, and so needs no other process to live.
A terminal needs a pty. A shell needs a pipe, since `> /dev/stderr` would truncate a file.
"""

from __future__ import annotations

import fcntl
import json
import os
import socket
import struct
import termios
import time
from contextlib import suppress
from typing import Iterator, NamedTuple, Sequence

from gpuferry.agent.store.attempts import Attempt
from gpuferry.core.model.plan import PIPE, TERMINAL, Plan
from gpuferry.core.system import files
from gpuferry.core.system.processes import is_same_user

_OUTPUT_FLAGS = 1  # the index of `oflag` in the list that tcgetattr returns
MAX_BYTES = 64 * 1024
# The job's stdin gets end-of-file once the client has been silent this long. That is long enough to
# reconnect, and short enough that a job at a prompt that nobody sees soon frees its GPU.
ABSENCE_S = 60


class _Copy(NamedTuple):
    source: int  # our end of a pty or a pipe
    log: int


class Streams:
    def __init__(self, plan: Plan, attempt: Attempt) -> None:
        self._copied: dict[str, _Copy] = {}  # the streams that do not go straight to their logs
        self._ptys: dict[int, int] = {}  # the job's end of each pty, by our end
        self.descriptors: list[int] = []  # every descriptor that is still open
        self._gap_mark = attempt.gap_mark
        self.stdout = self._open_output("stdout", plan, attempt)
        self.stderr = self._open_output("stderr", plan, attempt)
        self.terminal = next(iter(self._ptys.values()), None)
        self.input: int | None = None  # our end of stdin
        if plan.console.stdin == TERMINAL and self._ptys:
            self.input, self.stdin = next(iter(self._ptys.items()))
        elif plan.console.stdin == PIPE:
            self.stdin, self.input = os.pipe()
            os.set_blocking(self.input, False)
            self.descriptors += [self.stdin, self.input]
        else:
            self.stdin = os.open(os.devnull, os.O_RDONLY)
            self.descriptors.append(self.stdin)
        self.resize(plan.console.size)

    @property
    def sources(self) -> list[int]:
        return [copy.source for copy in self._copied.values()]

    def copy_to_logs(self) -> None:
        """Copy waiting output to the logs, dropping what a full disk will not take."""
        self._copy_stdout()
        for chunk in self._waiting_chunks("stderr"):
            self._copy_stdout()  # or a prompt could overtake what was printed just before it
            self._append("stderr", chunk)

    def resize(self, size: Sequence[int]) -> None:
        for pty in self._ptys:
            fcntl.ioctl(pty, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))

    def close_piped_input(self) -> None:
        if self.input is not None and self.input not in self._ptys:
            self.descriptors.remove(self.input)
            os.close(self.input)
            self.input = None

    def end_input(self) -> None:
        """Make the job's next read see end-of-file. A terminal needs this before every read."""
        self.close_piped_input()
        if self.input is not None:
            self.discard_input()
            os.write(self.input, b"\x04")

    def discard_input(self) -> None:
        if self.input in self._ptys:
            termios.tcflush(self.stdin, termios.TCIFLUSH)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _copy_stdout(self) -> None:
        for chunk in self._waiting_chunks("stdout"):
            self._append("stdout", chunk)

    def _waiting_chunks(self, name: str) -> Iterator[bytes]:
        if name in self._copied:
            with suppress(BlockingIOError):
                for _ in range(64):  # bounded, so that a flood on one stream starves nothing else
                    yield os.read(self._copied[name].source, files.CHUNK_BYTES)

    def _append(self, name: str, chunk: bytes) -> None:
        try:
            files.write_all(self._copied[name].log, chunk)
        except OSError:
            with suppress(OSError):
                self._gap_mark.touch(0o600)

    def _open_output(self, name: str, plan: Plan, attempt: Attempt) -> int:
        path = files.private_folder(attempt.path) / name
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.descriptors.append(log)
        if name in plan.console.terminals:
            ours, theirs = os.openpty()
            modes = termios.tcgetattr(theirs)
            modes[_OUTPUT_FLAGS] &= ~termios.OPOST  # log the bytes that the job wrote
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            self._ptys[ours] = theirs
        elif plan.in_python:
            return log
        else:
            ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._copied[name] = _Copy(ours, log)
        self.descriptors += [ours, theirs]
        return theirs


class Input(NamedTuple):
    """The header of some input. The client repeats it until accepted, and also as a heartbeat."""

    sender: str
    sequence: int
    ends: bool = False
    size: Sequence[int] | None = None


def deliver(address: str, header: Input, data: bytes) -> bool:
    """Pass input to the shim. Return False if the job is behind in reading, or is not there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as shim:
        shim.settimeout(5)
        try:
            shim.connect(f"\0{address}")
            if not is_same_user(shim):
                return False
            shim.send(json.dumps(header).encode() + b"\n" + data)
            return shim.recv(1) == b"y"
        except OSError:
            return False


class Keyboard:
    """Receives input in the shim, on an abstract socket, which leaves no file behind."""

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
        """Write as much input as the job accepts, or end-of-file if the client has gone."""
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
