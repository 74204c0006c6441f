"""This machine's addresses, and ports that no other job will be given."""

from __future__ import annotations

import array
import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name

LOOPBACK = "127.0.0.1"

_SIOCGIFCONF = 0x8912
_INTERFACE = struct.Struct("16s4x4s16x")  # an `ifreq` of a 64-bit kernel: name, address
_MOST_INTERFACES = 1024
# Below what the kernel hands out by itself, which it could do before a framework has bound ours.
_USUAL_PORTS = "20000-29999"
_TRIES = 2000


def interfaces(settings: Mapping[str, str], *, only_loopback: bool) -> dict[str, str]:
    """Names by address, the fastest first."""
    found = _configured()
    if wanted := settings.get("FERRY_INTERFACE"):
        names = wanted.split(",")
        if chosen := {address: name for address, name in found.items() if name in names}:
            return chosen
        raise FerryError(
            f"{host_name()} has no interface {wanted} with an IPv4 address",
            f"FERRY_INTERFACE with one of {', '.join(dict.fromkeys(found.values()))}",
        )
    if only_loopback:
        return {LOOPBACK: "lo"}
    return dict(sorted(found.items(), key=lambda item: (item[1] == "lo", -_speed(item[1]))))


def has_rdma() -> bool:
    """For NCCL: an active port, and a device file that this user may open."""
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    devices = Path("/dev/infiniband").glob("uverbs*")
    with suppress(OSError):
        is_active = any("ACTIVE" in state.read_text() for state in ports)
        return is_active and any(os.access(device, os.R_OK | os.W_OK) for device in devices)
    return False


class Port(NamedTuple):
    """Closing the listener frees it for a task. The mark keeps other jobs off it."""

    number: int
    listener: socket.socket
    mark: socket.socket


def reserve(address: str, settings: Mapping[str, str]) -> Port:
    wanted = settings.get("FERRY_PORTS", _USUAL_PORTS)
    low, _, high = wanted.partition("-")
    if not (low.isdigit() and high.isdigit() and 0 < int(low) <= int(high) < 65536):
        raise FerryError(f"FERRY_PORTS={wanted} is not a range of ports", _USUAL_PORTS)
    ports, first = range(int(low), int(high) + 1), int.from_bytes(os.urandom(2), "big")
    for step in range(min(len(ports), _TRIES)):
        with suppress(OSError):
            return listen(address, ports[(first + step) % len(ports)])
    raise FerryError(f"{host_name()} has no free port in {wanted}", "a wider FERRY_PORTS")


def listen(address: str, number: int, *, again: bool = False) -> Port:
    """The mark is a name that every user's ferry sees, and that goes with its holder."""
    mark, listener = socket.socket(socket.AF_UNIX), socket.socket()
    try:
        mark.bind(f"\0gpuferry-port-{number}")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, again)
        listener.bind((address, number))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        mark.close()
        listener.close()
        raise
    # Its connections inherit this, without which they would keep a successor from the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return Port(number, listener, mark)


def _configured() -> dict[str, str]:
    table = array.array("B", bytes(_INTERFACE.size * _MOST_INTERFACES))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(
            probe, _SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0])
        )
    rows = _INTERFACE.iter_unpack(table.tobytes()[: struct.unpack("iP", answer)[0]])
    return {
        socket.inet_ntoa(address): name.rstrip(b"\0").decode().partition(":")[0]
        for name, address in rows
    }


def _speed(name: str) -> int:
    """In Mbit/s. A bridge for containers claims a speed too, but leads to no other machine."""
    with suppress(OSError, ValueError):
        if not name.startswith(("docker", "virbr", "br-", "cni", "lxc", "podman")):
            return max(int(Path(f"/sys/class/net/{name}/speed").read_text()), 0)
    return 0
