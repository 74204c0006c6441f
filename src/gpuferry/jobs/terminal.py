"""Forwards the user's terminal and input to a job.

The terminal here keeps its signal keys and its output processing. Echo and line editing are left to
the job's pty, so that `getpass` and readline work.
"""

import math
import os
import select
import termios
import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.core.model.plan import NO_INPUT, PIPE, TERMINAL, Console
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.link.client import AgentClient

_CHUNK_BYTES = 64 * 1024
_PRESENCE_S = 5
_TICK_S = 0.2
_LOCAL_MODES, _CONTROL_CHARACTERS = 3, 6  # places in the list that tcgetattr gives


def describe() -> Console:
    """Describe this process's standard streams, for a job that is started attached."""
    terminals = [name for name, number in (("stdout", 1), ("stderr", 2)) if os.isatty(number)]
    if os.isatty(0):
        stdin = TERMINAL if terminals else PIPE
    else:
        stdin = NO_INPUT if _input_is_empty() else PIPE
    return Console(stdin, terminals, _size() or (24, 80), os.environ.get("TERM", "dumb"))


class InputForwarder:
    """Sends stdin and the terminal's size to the job, for as long as the block runs."""

    def __init__(self, agent: AgentClient, job_id: str, console: Console) -> None:
        self._agent = agent
        self._job_id = job_id
        self._wanted = console.stdin != NO_INPUT or bool(console.terminals)
        self._keys_one_by_one = console.stdin == TERMINAL and os.isatty(0)
        self._sender = os.urandom(6).hex()
        self._sequence = 0
        self._ended = console.stdin == NO_INPUT
        self._saved_modes: list[Any] | None = None
        self._modes_lock = threading.Lock()
        self._stopped = threading.Event()

    def __enter__(self) -> "InputForwarder":
        if self._wanted:
            self._take_terminal()
            in_background(self._forward)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._modes_lock:
            self._stopped.set()
            if self._saved_modes and _is_in_foreground():
                with suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSADRAIN, self._saved_modes)

    def say_goodbye(self) -> None:
        """Let the job read end-of-file now, rather than when it notices that nobody is there."""
        self._ended = True

        def tell() -> None:
            with suppress(FerryError):
                self._offer(b"")

        if self._wanted:
            messenger = threading.Thread(target=tell, daemon=True)
            messenger.start()
            messenger.join(2)

    def _forward(self) -> None:
        told_at, told_size = 0.0, _size()
        with suppress(FerryError):  # the job's `Follower` reports the error
            while not self._stopped.is_set():
                was_ended, data = self._ended, self._read()
                has_news = data or self._ended != was_ended or _size() != told_size
                if has_news or time.monotonic() - told_at > _PRESENCE_S:
                    told_size = _size()
                    self._deliver(data)
                    told_at = time.monotonic()

    def _deliver(self, data: bytes) -> None:
        self._sequence += 1
        delay_s = 0.01
        while not self._agent.link.persist(lambda: self._offer(data), math.inf):
            if self._stopped.wait(delay_s):
                return
            delay_s = min(delay_s * 1.5, 1)

    def _offer(self, data: bytes) -> bool:
        header = [self._sender, self._sequence, self._ended, _size()]
        with self._agent.open_input(self._job_id, header) as channel:
            channel.send_bytes(data)
            channel.end()
            return bool(channel.result())

    def _read(self) -> bytes:
        if self._ended or not _is_in_foreground():
            self._stopped.wait(_TICK_S)
            return b""
        self._take_terminal()  # again, since a shell resets it after Ctrl-Z
        try:
            if not select.select([0], [], [], _TICK_S)[0] or self._stopped.is_set():
                return b""
            data = os.read(0, _CHUNK_BYTES)
        except OSError:
            data = b""
        self._ended = not data
        return data

    def _take_terminal(self) -> None:
        with self._modes_lock, suppress(termios.error):
            if self._keys_one_by_one and _is_in_foreground() and not self._stopped.is_set():
                modes = termios.tcgetattr(0)
                if modes[_LOCAL_MODES] & termios.ICANON:
                    self._saved_modes = self._saved_modes or termios.tcgetattr(0)
                    modes[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
                    modes[_CONTROL_CHARACTERS][termios.VMIN] = 1
                    modes[_CONTROL_CHARACTERS][termios.VTIME] = 0
                    termios.tcsetattr(0, termios.TCSANOW, modes)


def _is_in_foreground() -> bool:
    """Say whether the terminal may be used. A background process that uses it gets stopped."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


def _input_is_empty() -> bool:
    try:
        return os.path.samestat(os.fstat(0), os.stat(os.devnull))
    except OSError:
        return True


def _size() -> tuple[int, int] | None:
    for number in (1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(number)
            return (rows, columns) if columns else None
    return None
