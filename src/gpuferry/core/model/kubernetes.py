"""Constants and records that the client, a job's pods and the pod that holds its files share."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from gpuferry.core.model.state import Outcome
from gpuferry.core.system import records
from gpuferry.core.system.records import Json

RETRY_HINT = "--retries N starts it again by itself"
SECRET_FOLDER = "/etc/ferry"
WORKER_ROLE, TRIGGER_ROLE = "worker", "trigger"  # the first argument of `agent/main/pod_boot.py`
HOLDER_PORT = 7411
DELIVERY_S = 120  # an evicted pod's time to deliver its files, after the job's grace period

# Names of the environment variables that Kubernetes fills in for a pod.
POD_NAME, POD_ADDRESS, NODE_NAME = "_FERRY_POD", "_FERRY_IP", "_FERRY_NODE"
SERVICE_ADDRESS = "_FERRY_SERVICE"  # set only in a holder that has its own volume claim
CONFINED = "_FERRY_CONFINED"  # set where the namespace has refused a pod that runs as root


class ObservedStatus(NamedTuple):
    """What the client has seen of a job in the Kubernetes API, which the agent cannot query."""

    is_gone: bool = False  # there is no Job
    is_finished: bool = False  # Kubernetes will start no more pods
    waiting: str | None = None  # why a pod is not running yet
    obstacle: Outcome | None = None  # why no pod will ever run
    endings: Mapping[str, Outcome] = {}  # by pod, how each was cut short; the oldest first
    stopped: Sequence[str] = ()  # the pods in which nothing runs any more

    @classmethod
    def from_json(cls, record: Json) -> ObservedStatus:
        status = records.from_json(cls, record)
        return status._replace(
            obstacle=status.obstacle and Outcome.from_json(record["obstacle"]),
            endings={p: Outcome.from_json(e) for p, e in record["endings"].items()},
        )


class HolderAccess(NamedTuple):
    """How a job's pod reaches the holder, the pod that keeps the job's files."""

    key: str
    holder: str | None = None  # the holder's address, unless a shared volume makes it unnecessary
    is_durable: bool = False  # a replacement holder has the same address and the same files
    # The holder meets Pod Security's `restricted` profile, so the job's pods must too.
    is_confined: bool = False

    @classmethod
    def mounted(cls) -> HolderAccess:
        return records.from_json(cls, records.read(Path(SECRET_FOLDER, "ticket.json")) or {})
