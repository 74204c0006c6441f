"""Serves `ferry shell`, either as the job itself or beside a running job's program.

Usage: IDLE_S, or --beside PID NAME
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from typing import Any, Callable

from . import listening
from .idleness import Idleness
from .wire import Wire, WireDead

# The first byte of each message. The client begins with OPEN.
OPEN, INPUT, END_OF_INPUT, SIZE, STDOUT, STDERR, EXIT = (bytes([kind]) for kind in range(7))
PATIENCE_S = 120

_WINDOW_BYTES = 128 * 1024  # small, so that Ctrl-C soon stops a flood of output
# Restores the job's variables after ~/.bashrc, which may activate another environment or set GPUs.
_BASHRC = r"""
ferry_kept=$(declare -p PATH PYTHONPATH LD_LIBRARY_PATH CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER \
    2>/dev/null)
[ ! -f ~/.bashrc ] || . ~/.bashrc
eval "$ferry_kept"; unset ferry_kept; cd "$FERRY_FOLDER"; PS1='($FERRY_JOB) \h:\W\$ '
"""


def main(arguments: list[str]) -> int:
    wire = Wire(PATIENCE_S, _WINDOW_BYTES)
    if arguments[0] == "--beside":
        listening.offer(wire, {}, arguments[2])
        job = f"/proc/{arguments[1]}"
        return _serve(wire, lambda: wire.is_dead or not os.path.exists(job), lambda: None)
    idleness = Idleness(float(arguments[0]))
    return _serve(listening.offer(wire, {}), idleness.has_lasted, idleness.touch)


def _serve(wire: Wire, is_over: Callable[[], bool], touch: Callable[[], None]) -> int:
    try:
        shell, keys, outputs = _start(json.loads((wire.receive() or b"")[1:]))
    except WireDead:
        return 1

    def pass_out(kind: bytes, output: int) -> None:
        with suppress(OSError):
            for data in iter(lambda: os.read(output, 65536), b""):
                touch()
                with suppress(WireDead):
                    wire.send(kind + data)
                # The shell's commands go on, and their output goes to the job's log.
                if wire.is_dead:
                    os.write(1, data)

    def pass_in() -> None:
        with suppress(OSError, WireDead):
            for message in iter(wire.receive, None):
                touch()
                _take(message[:1], message[1:], keys)

    pumps = [listening.in_background(pass_out, *output) for output in outputs.items()]
    listening.in_background(pass_in)
    while shell.poll() is None and not is_over():
        with suppress(subprocess.TimeoutExpired):
            shell.wait(0.25)
    status = 0 if shell.returncode is None else shell.returncode
    status = 128 - status if status < 0 else status
    if shell.returncode is None:
        os.killpg(shell.pid, signal.SIGHUP)
    for pump in pumps:  # wait only briefly, since a background process may hold the outputs open
        pump.join(0.5)
        while pump.is_alive() and wire.backlog_bytes >= _WINDOW_BYTES and not wire.is_dead:
            pump.join(0.5)
    with suppress(WireDead):
        wire.send(EXIT + bytes([status]))
    wire.drain(1)
    return status


def _start(request: dict[str, Any]) -> tuple[subprocess.Popen[bytes], int, dict[bytes, int]]:
    """Start the shell. Return it, the descriptor that feeds it, and those that it writes to."""
    command = [shutil.which("bash") or "/bin/sh"]
    os.environ.update(TERM=request["term"], FERRY_FOLDER=os.getcwd())
    if request["size"]:
        keys, theirs = os.openpty()
        ends, outputs = [theirs] * 3, {STDOUT: keys}
        _take(SIZE, bytes(request["size"]), keys)
        with open(listening.attempt_path("bashrc"), "w") as bashrc:
            bashrc.write(_BASHRC)
        command += ["--rcfile", bashrc.name] if command[0].endswith("bash") else []
    else:
        (stdin, keys), (out, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        ends, outputs = [stdin, stdout, stderr], {STDOUT: out, STDERR: errors}
    shell = subprocess.Popen(
        command,
        stdin=ends[0],
        stdout=ends[1],
        stderr=ends[2],
        start_new_session=True,
        preexec_fn=lambda: request["size"] and fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    for end in set(ends):
        os.close(end)
    return shell, keys, outputs


def _take(kind: bytes, data: bytes, keys: int) -> None:
    if kind == SIZE:
        fcntl.ioctl(keys, termios.TIOCSWINSZ, data)
    elif kind == END_OF_INPUT and not os.isatty(keys):
        os.close(keys)
    while kind == INPUT and data:
        data = data[os.write(keys, data) :]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
