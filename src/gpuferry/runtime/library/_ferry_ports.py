"""Finds which users own a TCP port of this machine, from the kernel's public tables."""

import os

_LISTENING = "0A"


def owners(port: int, client_port: int) -> "set[int]":
    """Return the uids of the port's listeners, and of its end of one client's connection.

    The connection counts too, because a program may accept it and then stop listening.
    """
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        if table.endswith("6") and not os.path.exists(table):
            continue
        with open(table) as lines:
            rows = [line.split() for line in lines][1:]
        for _, local, remote, state, _, _, _, uid, *_ in rows:
            is_ours = remote.endswith(f":{client_port:04X}")
            if local.endswith(f":{port:04X}") and (state == _LISTENING or is_ours):
                found.add(int(uid))
    return found
