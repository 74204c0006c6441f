"""What a job's pods are given, and what its folder keeps about them.

jobs/GROUP/0/pods/
    key.json       by which the holder and the pods know each other
    handed-over    Kubernetes has accepted its Jobs
    sight.json     what a client saw of them last
    INDEX/         see `tenancy`
kubernetes/GROUP   there until the job has ended and its objects are deleted
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from gpuferry.agent import records
from gpuferry.agent.distributed.shape import node_id
from gpuferry.agent.jobs import Job

SECRET_FOLDER = "/etc/ferry"
HOLDER_PORT = 7411
DELIVERY_S = 120  # what a pod that is taken away has, after the job's grace, to deliver its files

# Variables, which Kubernetes fills in.
POD_NAME, POD_ADDRESS, NODE_NAME = "_FERRY_POD", "_FERRY_IP", "_FERRY_NODE"
SERVICE_ADDRESS = "_FERRY_SERVICE"  # set only in a holder that has a claim of its own


class Ticket(NamedTuple):
    key: str
    holder: str | None = None  # its address, unless a volume makes it unnecessary
    is_durable: bool = False  # a replacement holder has the same address and the same files

    @classmethod
    def mounted(cls) -> Ticket:
        return records.from_json(cls, records.read(Path(SECRET_FOLDER, "ticket.json")) or {})


def folder_of(group: Job) -> Path:
    return group.path / "pods"


def key_of(group: Job) -> str:
    return str((records.read(folder_of(group) / "key.json") or {})["key"])


def group_of(job: Job) -> Job:
    """The one that was submitted: a trial's sweep, or a node's whole."""
    return job.sweep or (Job(job.root, job.plan.shape.job) if job.plan.shape else job)


def indexes_of(job: Job) -> range:
    """The pods that work for a job or a trial."""
    if job.plan.shape:
        return range(len(job.plan.shape.endpoints))
    return range(0) if job.plan.sweep else range(max(job.number - 1, 0), max(job.number, 1))


def served_by(group: Job, index: int) -> Job:
    """The job or trial whose end is that pod's."""
    return group.trial(index + 1) if group.plan.sweep else group


def charges_of(group: Job, index: int) -> list[str]:
    """The ids of those whose stewards run in that pod."""
    if not group.plan.shape:
        return [served_by(group, index).id]
    return [node_id(group.id, index), *[group.id] * (index == 0)]


def eviction_notice(job: Job) -> Path:
    """A file by which this pod tells its stewards that it is being taken away."""
    return job.path / f"evicted-{os.environ[POD_NAME]}"
