"""The worker that runs remote functions.

A child makes the calls. This process passes messages and output along, so it keeps the wire alive
whatever a function does, and can tell how the child died. Between calls it also brings the working
copy up to date: the client sends CHANGES and their CONTENT just ahead of a CALL, without waiting.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import time
from contextlib import suppress

from . import calls, listening, syncing
from .reads import ReadLog
from .syncing import Changes, WorkingCopy
from .wire import Wire, WireDead

# The first byte of each message.
CALL, INTERRUPT, GOODBYE, RESULT, STDOUT, STDERR, DEATH = (bytes([kind]) for kind in range(7))
SETTINGS, CHANGES, CONTENT, STALE, UNWRITABLE, SET_ASIDE = (bytes([kind]) for kind in range(7, 13))
DIGEST_LENGTH = 64  # CONTENT is a file's hash, and then the next piece of that file
PATIENCE_S = 60

_OUTPUT_POLL_S = 0.05
_INTERRUPT_GRACE_S = 5


class _Worker:
    def __init__(self) -> None:
        self._copy = WorkingCopy()
        self._changes: Changes = {}  # for the next call
        self._has_refused = False
        self._reads = ReadLog(self._copy.folders)
        self._calls, theirs = multiprocessing.Pipe()
        # Unlike a multiprocessing child, a plain fork exits as a script does and flushes its files.
        self._child = os.fork()
        if not self._child:
            self._calls.close()
            self._reads.record_this_process()
            calls.answer(theirs)
            sys.exit()
        self._exit_code: int | None = None
        self._grace_s = 0.0
        theirs.close()
        self._logs = {
            kind: os.open(listening.attempt_path(name), os.O_RDONLY)
            for kind, name in ((STDOUT, "stdout"), (STDERR, "stderr"))
        }
        self._is_leaving = False  # the client has said goodbye
        # When to kill the child: `_kill_at` after an interrupt, `_deadline` after `_dismiss`.
        self._kill_at = self._deadline = float("inf")
        self._wire = listening.offer(Wire(PATIENCE_S), {"python": sys.version_info[:2]})

    def serve(self) -> int:
        listening.in_background(self._pass_in)
        with suppress(WireDead):
            self._pass_out()
        has_said_goodbye = self._is_leaving
        if not has_said_goodbye:  # the client is gone, or the child has died
            self._signal(signal.SIGINT)
            self._dismiss()
        while self._is_alive():
            self._next_result()
        if not has_said_goodbye:
            self._wire.drain(5)
        return 0 if has_said_goodbye else 1

    def _pass_in(self) -> None:
        with suppress(WireDead, OSError):
            for message in iter(self._wire.receive, None):
                kind = message[:1]
                if kind == GOODBYE:
                    self._is_leaving = True
                    self._dismiss()
                elif kind == INTERRUPT:
                    self._kill_at = time.monotonic() + _INTERRUPT_GRACE_S
                    self._signal(signal.SIGINT)
                else:
                    self._kill_at = float("inf")
                    self._prepare(message)
                    if kind == CALL and not self._has_refused:
                        self._calls.send_bytes(message, 1)

    def _dismiss(self) -> None:
        """Have the child exit, with the job's grace period to finish writing."""
        self._deadline = time.monotonic() + self._grace_s
        with suppress(OSError):
            self._calls.send_bytes(b"")

    def _signal(self, number: int) -> None:
        if self._exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _is_alive(self) -> bool:
        if self._exit_code is None:
            pid, status = os.waitpid(self._child, os.WNOHANG)
            if pid:
                was_killed = os.WIFSIGNALED(status)
                self._exit_code = -os.WTERMSIG(status) if was_killed else os.WEXITSTATUS(status)
        return self._exit_code is None

    def _next_result(self) -> bytes | None:
        """Wait briefly for a result, and kill a child whose time is up."""
        if time.monotonic() > min(self._kill_at, self._deadline):
            self._signal(signal.SIGKILL)
        try:
            return self._calls.recv_bytes() if self._calls.poll(_OUTPUT_POLL_S) else None
        except (EOFError, OSError):  # the child is exiting
            time.sleep(_OUTPUT_POLL_S / 10)
            return None

    def _prepare(self, message: bytes) -> None:
        """Apply the message to the working copy. After a refusal, no more calls are made."""
        if self._has_refused:
            return
        kind = message[:1]
        try:
            if kind == SETTINGS:
                data_paths, self._grace_s = pickle.loads(message[1:])
                self._copy.unshare_data(data_paths)
            elif kind == CHANGES:
                if self._changes:  # the call that followed the earlier changes was aborted
                    self._copy.clear_incoming()
                self._changes = syncing.decode(message[1:])
                edited = self._copy.edited_paths(self._changes)
                path = self._reads.first_used(edited, self._child)
                if path:
                    self._refuse(STALE, self._copy.name_of(path))
            elif kind == CONTENT:
                digest = message[1 : 1 + DIGEST_LENGTH].decode()
                self._copy.receive(digest, message[1 + DIGEST_LENGTH :])
            elif self._changes:
                changes, self._changes = self._changes, {}
                for names in self._copy.apply(changes):
                    self._wire.send(SET_ASIDE + pickle.dumps(names))
        except OSError as error:
            self._refuse(UNWRITABLE, str(error))
            self._copy.clear_incoming()

    def _refuse(self, kind: bytes, why: str) -> None:
        self._has_refused = True
        self._wire.send(kind + os.fsencode(why))

    def _pass_out(self) -> None:
        while self._is_alive():
            if self._wire.is_dead:
                raise WireDead
            result = self._next_result()
            self._send_output()
            if result is not None:
                self._kill_at = float("inf")
                self._wire.send(RESULT + result)
        self._send_output()
        self._wire.send(DEATH + str(self._exit_code).encode())

    def _send_output(self) -> None:
        for kind, log in self._logs.items():
            unread = os.fstat(log).st_size - os.lseek(log, 0, os.SEEK_CUR)
            for _ in range(0, unread, 2**20):
                self._wire.send(kind + os.read(log, 2**20))


if __name__ == "__main__":
    sys.exit(_Worker().serve())
