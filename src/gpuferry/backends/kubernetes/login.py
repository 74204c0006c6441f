"""Lets kubectl's credential plug-in talk to the user, before ferry uses kubectl's streams."""

import os
import select
import subprocess
import sys
import time

_QUIET_S = 1  # a plug-in that has a valid token is done by then, and an error comes again later


def log_in(command: list[str]) -> None:
    """Run a harmless kubectl command, and show what it says if it then waits for the user."""
    keyboard = None if os.isatty(0) else subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=keyboard, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as kubectl:
        assert kubectl.stderr
        unshown, said_at = b"", 0.0
        while kubectl.poll() is None:  # not to the pipe's end, which a browser may hold off
            if select.select([kubectl.stderr], [], [], 0.02)[0]:
                said_at = said_at if unshown else time.monotonic()
                unshown += os.read(kubectl.stderr.fileno(), 4096)
            if unshown and time.monotonic() - said_at > _QUIET_S:
                print(unshown.decode(errors="replace"), end="", file=sys.stderr, flush=True)
                unshown = b""
