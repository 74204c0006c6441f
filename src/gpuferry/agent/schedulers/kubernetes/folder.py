"""What a job's pods are given, and what its folder keeps about them.

jobs/GROUP/0/pods/
    key.json       by which the holder and the pods know each other
    handed-over    Kubernetes has accepted its Jobs
    sight.json     what a client saw of them last
    INDEX/         see `pod_lease`
kubernetes/GROUP   there until the job has ended and its objects are deleted
"""

from __future__ import annotations

import os
from pathlib import Path

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.kubernetes import (
    POD_NAME,
    ObservedStatus,
)
from gpuferry.core.model.topology import node_id
from gpuferry.core.system import records


def folder_of(group: Job) -> Path:
    return group.path / "pods"


def key_of(group: Job) -> str:
    return str((records.read(folder_of(group) / "key.json") or {})["key"])


def group_of(job: Job) -> Job:
    """The one that was submitted: a trial's sweep, or a node's whole."""
    return job.sweep or (Job.open(job.root, job.plan.shape.job) if job.plan.shape else job)


def indexes_of(job: Job) -> range:
    """The pods that work for a job or a trial."""
    if job.plan.shape:
        return range(len(job.plan.shape.endpoints))
    return range(0) if job.plan.sweep else range(max(job.number - 1, 0), max(job.number, 1))


def served_by(group: Job, index: int) -> Job:
    """The job or trial whose end is that pod's."""
    return group.trial(index + 1) if group.plan.sweep else group


def charges_of(group: Job, index: int) -> list[str]:
    """The ids of those whose runners run in that pod."""
    if not group.plan.shape:
        return [served_by(group, index).id]
    return [node_id(group.id, index), *[group.id] * (index == 0)]


def eviction_notice(job: Job) -> Path:
    """A file by which this pod tells its runners that it is being taken away."""
    return job.path / f"evicted-{os.environ[POD_NAME]}"


def last_observed(group: Job) -> ObservedStatus:
    record = records.read(folder_of(group) / "sight.json")
    return ObservedStatus.from_json(record) if record else ObservedStatus()


def save_observed(group: Job, observed: ObservedStatus) -> ObservedStatus:
    """Save and return it with the endings seen earlier, since a deleted pod is soon gone."""
    earlier = last_observed(group)
    merged = observed._replace(endings={**earlier.endings, **observed.endings})
    if merged != earlier:
        records.write(folder_of(group) / "sight.json", records.to_json(merged))
    return merged
