"""Waits for a distributed job's nodes, resets them for a retry, and dismisses them at its end."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Callable

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator.node_client import locate
from gpuferry.agent.distributed.node.runner import FIRST_CALL_S, renew
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.this_agent import host_name

_LONGEST_POLL_S = 2
REMINDING_S = FIRST_CALL_S / 10  # between calls of `keep_nodes`
_SILENCES = 3  # after this many timeouts, a node that has died counts as gone


def await_nodes(job: Job, pause: Callable[[float], None]) -> None:
    """Wait until all nodes answer. `pause` raises if the scheduler has given up on them."""

    def trouble_with(endpoint: Endpoint) -> str:
        try:
            peers.dial(endpoint, peers.secret_of(job), peers.silence_s(job)).hang_up()
        except LinkLost as error:
            return f"{endpoint.host} ({error.message})"
        return ""

    began = all_there_since = time.monotonic()
    while True:
        located = [locate(job, endpoint) for endpoint in job.plan.topology.endpoints]
        if not all(located):
            all_there_since = time.monotonic()
        elif not any(troubles := threads.map_in_threads(trouble_with, filter(None, located))):
            return
        elif time.monotonic() - all_there_since > _SILENCES * peers.silence_s(job):
            raise FerryError(
                f"{host_name()} cannot connect to {', '.join(filter(None, troubles))}",
                "ask for a firewall or a NetworkPolicy to allow that; FERRY_PORTS picks the ports",
            )
        pause(min(0.05 + (time.monotonic() - began) / 100, _LONGEST_POLL_S))


def forget_nodes(job: Job) -> None:
    """Reset the folders of the nodes that a scheduler gave the job earlier."""
    for endpoint in job.plan.topology.endpoints:
        with suppress(NoSuchJob):
            renew(Job.open(job.root, endpoint.node))


def keep_nodes(job: Job) -> None:
    """Ask the nodes to go on waiting for the coordinator."""
    _tell_nodes(job, "stay")


def dismiss_nodes(job: Job) -> None:
    """End the nodes, and wait until they have. An unreachable node ends by itself, later."""
    _tell_nodes(job, "dismiss")


def _tell_nodes(job: Job, call: str) -> None:
    def tell(endpoint: Endpoint) -> None:
        with suppress(FerryError):
            if located := locate(job, endpoint):
                peer = peers.dial(located, peers.secret_of(job), peers.silence_s(job))
                peer.call(call)
                peer.hang_up()

    if job.secrets.variables():
        with job.task.supervisor.beating():
            threads.map_in_threads(tell, job.plan.topology.endpoints)
