"""Which pod runs which part of a job, and what the job's folder records about its pods.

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
    """Return the job that was submitted: a trial's sweep, a node's distributed job, or itself."""
    return job.sweep or (Job.open(job.root, job.plan.shape.job) if job.plan.shape else job)


def indexes_of(job: Job) -> range:
    """Return the indexes of the pods that work for a job or a trial."""
    if job.plan.shape:
        return range(len(job.plan.shape.endpoints))
    return range(0) if job.plan.sweep else range(max(job.number - 1, 0), max(job.number, 1))


def served_by(group: Job, index: int) -> Job:
    """Return the job or trial whose end also ends the pod at this index."""
    return group.trial(index + 1) if group.plan.sweep else group


def jobs_in_pod(group: Job, index: int) -> list[str]:
    """Return the ids of the jobs that have a runner in the pod at this index."""
    if not group.plan.shape:
        return [served_by(group, index).id]
    node = node_id(group.id, index)
    return [node, group.id] if index == 0 else [node]


def eviction_notice(job: Job) -> Path:
    """Return the file by which this pod tells its runners that it is being evicted."""
    return job.path / f"evicted-{os.environ[POD_NAME]}"


def last_observed(group: Job) -> ObservedStatus:
    record = records.read(folder_of(group) / "sight.json")
    return ObservedStatus.from_json(record) if record else ObservedStatus()


def save_observed(group: Job, observed: ObservedStatus) -> ObservedStatus:
    """Save and return the status with the endings seen earlier, since deleted pods soon vanish."""
    earlier = last_observed(group)
    merged = observed._replace(endings={**earlier.endings, **observed.endings})
    if merged != earlier:
        records.write(folder_of(group) / "sight.json", records.to_json(merged))
    return merged
