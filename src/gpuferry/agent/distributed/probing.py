"""Finding, by trying, an address of each node that all the others reach."""

from __future__ import annotations

import queue
import socket
import time
from contextlib import suppress
from typing import Dict, Optional, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError

Findings = Dict[str, Dict[str, Optional[str]]]  # by node and address: what is wrong, if anything

_STRAGGLING_S = 0.1
_AT_ONCE = 64


def probe(
    targets: Sequence[tuple[Endpoint, Sequence[int]]], secret: bytes, *, is_patient: bool
) -> Findings:
    """Try each node's own port and its tasks' at each of its addresses.

    Unless patient, it waits only a moment for the rest once every node has been reached somehow.
    """
    trials = [(node, ports, address) for node, ports in targets for address in node.addresses]
    pending = iter(trials)
    answers: queue.SimpleQueue[tuple[str, str, str | None]] = queue.SimpleQueue()

    def work() -> None:
        for node, ports, address in pending:
            answers.put((node.node, address, _problem(node, ports, address, secret)))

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
    """`seen_from` has each host with its findings. Raises with the pair that cannot connect."""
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


def _problem(node: Endpoint, ports: Sequence[int], address: str, secret: bytes) -> str | None:
    port = node.port
    try:
        peers.dial_at(address, node, secret).close()
        for port in ports:
            socket.create_connection((address, port), peers.DIALLING_S).close()
    except OSError as error:
        return f"{peers.words_for(error)} on port {port}"
    return None
