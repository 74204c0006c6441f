"""Reads the kernel's public table of TCP sockets, which says who owns each. It runs on Linux."""

import os
import socket
import struct
from typing import List, NamedTuple, Set, Tuple

Address = Tuple[str, int]
CONNECTING, LISTENING = 2, 10

_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Socket(NamedTuple):
    local: Address
    remote: Address
    state: int
    uid: int
    inode: int  # 0 once the socket is closed, after which `uid` reads as root


def sockets() -> List[Socket]:
    """List the sockets of this network namespace. A row can be missed while others come and go."""
    found = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        if table.endswith("6") and not os.path.exists(table):
            continue
        with open(table) as lines:
            rows = [line.split() for line in lines][1:]
        for _, local, remote, state, _, _, _, uid, _, inode, *_ in rows:
            ends = _parse_address(local), _parse_address(remote)
            found.append(Socket(*ends, int(state, 16), int(uid), int(inode)))
    return found


def owners(port: int, client_port: int) -> Set[int]:
    """Return the uids of the port's listeners, and of its end of one client's connection.

    The connection counts too, because a program may accept it and then stop listening.
    """
    return {
        each.uid
        for each in sockets()
        if each.local[1] == port and (each.state == LISTENING or each.remote[1] == client_port)
    }


def is_from_this_user(peer: socket.socket) -> bool:
    """Say whether this user or root made a loopback connection that has been accepted."""
    ends = peer.getpeername()[:2], peer.getsockname()[:2]
    for _ in range(3):
        uids = {each.uid for each in sockets() if each.inode and each[:2] == ends}
        if uids:
            return uids <= {0, os.geteuid()}
    return "microsoft" in os.uname().release.lower()  # WSL does not list Windows' browser


def _parse_address(text: str) -> Address:
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    packed = struct.pack(f"={len(words)}I", *words)
    if packed.startswith(_MAPPED_IPV4):
        packed = packed[len(_MAPPED_IPV4) :]
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return socket.inet_ntop(family, packed), int(port, 16)
