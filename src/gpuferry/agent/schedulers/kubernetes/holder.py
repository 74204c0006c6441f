"""Process 1 of the holder, the pod that keeps job folders.

This file is sent as text in the pod's manifest, with a call of `hold`.
"""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

_ASK = """
import sys
sys.path.insert(0, sys.argv[1])
from gpuferry.agent.schedulers.kubernetes.retention import is_holder_needed
print(is_holder_needed(sys.argv[2]))
"""


def hold(root: str, port: int, idle_s: float, bundle: str) -> None:
    # Kubernetes replaces only a pod that has failed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listeners = [socket.create_server(("", port))] if port else []
    last_use, newest = time.monotonic(), ""
    while time.monotonic() - last_use < idle_s or (port and is_needed(root, bundle)):
        for listener in select.select(listeners, [], [], 5)[0]:
            with suppress(OSError), listener.accept()[0] as caller:
                if os.fork() == 0:
                    try:
                        hand_over(root, caller)
                    finally:
                        os._exit(1)
        with open("/proc/loadavg") as load:
            earlier, newest = newest, load.read().split()[-1]  # the pod's latest process id
        # Asking the agent counts as use too, so the next question comes after another `idle_s`.
        if newest != earlier or sum(map(str.isdigit, os.listdir("/proc"))) > 1:
            last_use = time.monotonic()


def is_needed(root: str, bundle: str) -> bool:
    """Ask the agent whether the holder is needed. With jobs and no answer, assume that it is."""
    if not (os.path.isdir(f"{root}/jobs") and os.listdir(f"{root}/jobs")):
        return False
    command = [sys.executable, "-ISXutf8", "-c", _ASK, f"{root}/agents/{bundle}", root]
    return subprocess.run(command, stdout=subprocess.PIPE).stdout.strip() != b"False"


def hand_over(root: str, caller: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.alarm(10)
    named = re.fullmatch(rb"([0-9a-f]+) ([a-z0-9]+) *", caller.recv(64, socket.MSG_WAITALL))
    if named and os.path.isdir(f"{root}/jobs/{named[2].decode()}"):
        signal.alarm(0)
        os.dup2(caller.fileno(), 0)
        main = f"{root}/agents/{named[1].decode()}/gpuferry/agent/__main__.py"
        os.execv(sys.executable, [sys.executable, "-ISXutf8", main, "reception", root, named[2]])
