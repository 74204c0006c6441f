"""What the client, the holder and a job's pods agree on."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from gpuferry.core.model.state import Outcome
from gpuferry.core.system import records
from gpuferry.core.system.records import Json

RETRY_HINT = "--retries N starts it again by itself"
SECRET_FOLDER = "/etc/ferry"
HOLDER_PORT = 7411
DELIVERY_S = 120  # what a pod that is taken away has, after the job's grace, to deliver its files

# Variables, which Kubernetes fills in.
POD_NAME, POD_ADDRESS, NODE_NAME = "_FERRY_POD", "_FERRY_IP", "_FERRY_NODE"
SERVICE_ADDRESS = "_FERRY_SERVICE"  # set only in a holder that has a claim of its own


class ObservedStatus(NamedTuple):
    is_gone: bool = False  # there is no Job
    is_finished: bool = False  # Kubernetes will start no more pods
    waiting: str | None = None  # why one is not running yet
    obstacle: Outcome | None = None  # why none ever will
    endings: Mapping[str, Outcome] = {}  # of the pods that were cut short, the oldest first
    stopped: Sequence[str] = ()  # the pods in which nothing runs any more

    @classmethod
    def from_json(cls, record: Json) -> ObservedStatus:
        sight = records.from_json(cls, record)
        return sight._replace(
            obstacle=sight.obstacle and Outcome.from_json(record["obstacle"]),
            endings={p: Outcome.from_json(e) for p, e in record["endings"].items()},
        )


class HolderAccess(NamedTuple):
    key: str
    holder: str | None = None  # its address, unless a volume makes it unnecessary
    is_durable: bool = False  # a replacement holder has the same address and the same files

    @classmethod
    def mounted(cls) -> HolderAccess:
        return records.from_json(cls, records.read(Path(SECRET_FOLDER, "ticket.json")) or {})
