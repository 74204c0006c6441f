"""The worker behind remote functions.

A child makes the calls. This process only passes messages and output along, so it keeps the wire
alive whatever a function does, and can tell how the child died.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from . import calls, listening
from .wire import Wire, WireDead

# The first byte of each message.
CALL, INTERRUPT, GOODBYE, RESULT, STDOUT, STDERR, DEATH = (bytes([kind]) for kind in range(7))
PATIENCE_S = 60

_OUTPUT_POLL_S = 0.05
_INTERRUPT_GRACE_S = 5


class _Worker:
    def __init__(self) -> None:
        self._calls, theirs = multiprocessing.Pipe()
        self._child = multiprocessing.get_context("fork").Process(
            target=_be_the_child, args=[theirs, self._calls]
        )
        self._child.start()
        theirs.close()
        self._logs = {
            kind: os.open(listening.log_path(name), os.O_RDONLY)
            for kind, name in ((STDOUT, "stdout"), (STDERR, "stderr"))
        }
        self._is_leaving = threading.Event()
        self._kill_at = float("inf")
        self._wire = listening.offer(Wire(PATIENCE_S), {"python": sys.version_info[:2]})

    def serve(self) -> int:
        listening.in_background(self._pass_in)
        with suppress(WireDead):
            self._pass_out()
        if not self._is_leaving.is_set():
            self._child.kill()
            self._wire.drain(5)
        return 0 if self._is_leaving.is_set() else 1

    def _pass_in(self) -> None:
        with suppress(WireDead, OSError):
            for message in iter(self._wire.receive, None):
                if message[:1] == CALL:
                    self._kill_at = float("inf")
                    self._calls.send_bytes(message, 1)
                    continue
                self._kill_at = time.monotonic() + _INTERRUPT_GRACE_S
                if message[:1] == GOODBYE:
                    self._is_leaving.set()
                    self._calls.send_bytes(b"")
                elif self._child.pid:
                    os.kill(self._child.pid, signal.SIGINT)

    def _pass_out(self) -> None:
        while self._child.is_alive():
            if self._wire.is_dead:
                raise WireDead
            if time.monotonic() > self._kill_at:
                self._child.kill()
            result = None
            if self._calls in wait([self._calls, self._child.sentinel], _OUTPUT_POLL_S):
                with suppress(EOFError, OSError):
                    result = self._calls.recv_bytes()
            self._send_output()
            if result is not None:
                self._kill_at = float("inf")
                self._wire.send(RESULT + result)
        self._send_output()
        self._wire.send(DEATH + str(self._child.exitcode).encode())

    def _send_output(self) -> None:
        for kind, log in self._logs.items():
            unread = os.fstat(log).st_size - os.lseek(log, 0, os.SEEK_CUR)
            for _ in range(0, unread, 2**20):
                self._wire.send(kind + os.read(log, 2**20))


def _be_the_child(connection: Connection, parents: Connection) -> None:
    parents.close()
    multiprocessing.set_start_method(None, force=True)  # as in a script, the function's to choose
    calls.answer(connection)


if __name__ == "__main__":
    sys.exit(_Worker().serve())
