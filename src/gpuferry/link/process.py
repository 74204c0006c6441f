"""Starts the local process that carries a link, such as `ssh`. It is imported before all else."""

import fcntl
import io
import os
import signal
import subprocess
import sys
from contextlib import suppress

_PIPE_BYTES = 1024 * 1024


class TransportProcess:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        # A file, not a pipe: the process behind a shared connection outlives us and keeps it open.
        self.stderr = _nameless_file()
        # ssh needs the terminal for prompts, but Ctrl-C and Ctrl-\ are meant for the job. Blocked
        # signals stay blocked in a child, whatever handlers it installs.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGQUIT})
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.stderr
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        if sys.platform == "linux":
            for pipe in (self.input, self.output):
                with suppress(OSError):  # the kernel limits the total size of a user's pipes
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def discard(self) -> None:
        with self.stderr, self.process:
            self.process.kill()


def _nameless_file() -> io.BufferedRandom:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stderr"), "r+b")
    import tempfile

    return tempfile.TemporaryFile()
