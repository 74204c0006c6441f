"""Joins the user's terminal to a shell that runs in a job."""

import json
import os
import signal
import struct
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from gpuferry.core.system import files
from gpuferry.jobs.sessions.serving import Session
from gpuferry.runtime.services import shell as service
from gpuferry.runtime.services.listening import MAIN, in_background
from gpuferry.runtime.services.wire import Wire, WireDead

_SILENCE_S = 3


def interact(session: Session, name: str = MAIN) -> int | None:
    """Relay until the shell ends. Return its exit status, or None if the wire died first."""
    wire = session.connect(Wire(service.PATIENCE_S), name)
    is_terminal = os.isatty(0) and os.isatty(1)
    settings = {"term": os.environ.get("TERM", "dumb"), "size": is_terminal and list(_size())}
    with suppress(WireDead), _raw(wire) if is_terminal else nullcontext():
        wire.send(service.OPEN + json.dumps(settings).encode())
        in_background(_pass_in, wire, is_terminal)
        for message in iter(wire.receive, None):
            if message[:1] == service.EXIT:
                return message[1]
            files.write_all(1 if message[:1] == service.STDOUT else 2, message[1:])
    return None


def _pass_in(wire: Wire, is_terminal: bool) -> None:
    with suppress(WireDead):
        with suppress(OSError):
            while keys := os.read(0, 65536):
                if is_terminal and b"\x03" in keys and wire.silence_s > _SILENCE_S:
                    wire.close()  # Ctrl-C is the way out of a dead link
                wire.send(service.INPUT + keys)
        wire.send(service.END_OF_INPUT)


@contextmanager
def _raw(wire: Wire) -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    previous = signal.signal(
        signal.SIGWINCH, lambda *_: in_background(wire.send, service.SIZE + _size())
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, previous)
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


def _size() -> bytes:
    columns, rows = os.get_terminal_size(1)
    return struct.pack("HHHH", rows, columns, 0, 0)
