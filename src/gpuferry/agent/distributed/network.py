"""A node's addresses and ports, and probing for an address that all other nodes reach."""

from __future__ import annotations

import array
import fcntl
import os
import queue
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Dict, Mapping, NamedTuple, Optional, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name
from gpuferry.runtime.services import gates

LOOPBACK = "127.0.0.1"

_SIOCGIFCONF = 0x8912
_INTERFACE = struct.Struct("16s4x4s16x")  # an `ifreq` of a 64-bit kernel: name, address
_MOST_INTERFACES = 1024
# These are below the ephemeral ports, which the kernel could hand out before a framework binds one.
_USUAL_PORTS = "20000-29999"
_TRIES = 2000
Findings = Dict[str, Dict[str, Optional[str]]]  # by node and address: what is wrong, if anything

_STRAGGLING_S = 0.1
_AT_ONCE = 64


class NoPrivacy(FerryError):
    """The frameworks' ports cannot be kept private on this node."""


def interfaces(settings: Mapping[str, str], *, only_loopback: bool) -> dict[str, str]:
    """Return the name of each interface by its address, the fastest first."""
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
    """Say whether NCCL can use RDMA: a port is active, and this user may open its device."""
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    devices = Path("/dev/infiniband").glob("uverbs*")
    with suppress(OSError):
        is_active = any("ACTIVE" in state.read_text() for state in ports)
        return is_active and any(os.access(device, os.R_OK | os.W_OK) for device in devices)
    return False


class Port(NamedTuple):
    """A reserved port. Closing the listener frees it for a task; the mark keeps other jobs off."""

    number: int
    listener: socket.socket
    mark: socket.socket


def reserve(address: str, settings: Mapping[str, str]) -> Port:
    """Listen on a random free port in the range FERRY_PORTS."""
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
    """Listen on a port, and mark it with a socket name that every user's ferry can see."""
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
    # Accepted connections inherit SO_REUSEADDR. Without it they would stop a restarted node from
    # binding the port.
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
    """Return Mbit/s, or 0 for a container bridge, which claims a speed but leads nowhere."""
    with suppress(OSError, ValueError):
        if not name.startswith(("docker", "virbr", "br-", "cni", "lxc", "podman")):
            return max(int(Path(f"/sys/class/net/{name}/speed").read_text()), 0)
    return 0


def probe(
    targets: Sequence[tuple[Endpoint, Sequence[int]]], secret: bytes, *, is_patient: bool
) -> Findings:
    """Try each node's own port and its tasks' at each of its addresses.

    Unless `is_patient`, the other addresses get only a moment once each node has answered at one.
    """
    trials = [(node, ports, address) for node, ports in targets for address in node.addresses]
    pending = iter(trials)
    answers: queue.SimpleQueue[tuple[str, str, str | None]] = queue.SimpleQueue()

    def work() -> None:
        for node, ports, address in pending:
            answers.put((node.node, address, _try_address(node, ports, address, secret)))

    for _ in trials[:_AT_ONCE]:
        threads.in_background(work)
    findings: Findings = {node.node: {} for node, _ in targets}
    unreached, deadline = set(findings), None
    with suppress(queue.Empty):
        for _ in trials:
            name, address, problem = answers.get(
                timeout=deadline and max(deadline - time.monotonic(), 0)
            )
            findings[name][address] = problem
            unreached -= set() if problem else {name}
            if not (unreached or is_patient or deadline):
                deadline = time.monotonic() + _STRAGGLING_S
    return findings


def common_address(target: Endpoint, seen_from: Sequence[tuple[str, Findings]]) -> str:
    """Return an address that every host in `seen_from` reached, or raise, naming who could not."""
    views = [(host, found[target.node]) for host, found in seen_from if target.node in found]
    for address in target.addresses:
        if all(view.get(address, "untried") is None for _, view in views):
            return address
    hint = "open the ports between them (FERRY_PORTS names the range), or leave one out of --on"
    for host, view in views:
        if None not in view.values():
            tried = ", ".join(f"{address}: {problem}" for address, problem in sorted(view.items()))
            raise FerryError(f"{host} cannot connect to {target.host} ({tried})", hint)
    reached = "; ".join(
        f"{host} at {', '.join(address for address in view if view[address] is None)}"
        for host, view in views
    )
    raise FerryError(f"no one address of {target.host} is reached by all: {reached}", hint)


def _try_address(node: Endpoint, ports: Sequence[int], address: str, secret: bytes) -> str | None:
    port = node.port
    try:
        peers.dial_at(address, node, secret).close()
        for port in ports:
            socket.create_connection((address, port), peers.DIALLING_S).close()
    except OSError as error:
        return f"{peers.describe_error(error)} on port {port}"
    return None


def require_privacy(others: Sequence[Endpoint], secret: bytes, timeout_s: float) -> None:
    """Raise unless gates work here, and this node's connections reach the others unchanged."""

    def check(other: Endpoint) -> None:
        peer = peers.dial(other, secret, timeout_s)
        try:
            if peer.call("caller") != peer.ends[0]:
                raise gates.Exposed(f"its connections to {other.host} go through NAT or a proxy")
        finally:
            peer.hang_up()

    try:
        gates.prove_possible()
        for first in range(0, len(others), _AT_ONCE):
            threads.map_in_threads(check, others[first : first + _AT_ONCE])
    except gates.Exposed as obstacle:
        raise NoPrivacy(
            f"the job's ports cannot be kept private on {host_name()}: {obstacle}",
            "--trust-network, if everyone who can reach its machines may run code as you",
        ) from None
