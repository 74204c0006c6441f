"""Gives a pod its job's folder: on a mounted volume, or as a copy that goes to the holder."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Sequence

from gpuferry.agent.schedulers.kubernetes import folder, turns
from gpuferry.agent.schedulers.kubernetes.pod_lease import PodLease
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.topology import node_id

_TIDYING_S = 5


class JobStorage(ABC):
    """Hides from a pod whether the job's folder is mounted or has to be copied."""

    @abstractmethod
    def enter(self, pod: str, address: Sequence[object]) -> list[Job]:
        """Take the lease on the pod's index, and return the jobs that run in this pod."""

    def unpack(self) -> None:
        """Fetch whatever the jobs start from."""
        return

    @abstractmethod
    def lease_state(self) -> str:
        """Return the state of the pod's lease. Call this at least every few seconds."""

    def flush(self) -> None:
        """Return once what the job has written so far would survive the pod."""
        return

    def expect_end(self) -> None:
        """Stop routine copying, to leave the remaining time for what the job saves now."""
        return

    @abstractmethod
    def leave(self, *, is_cut_short: bool) -> None:
        """Deliver the last outputs and give up the lease, once the job's processes have ended."""


class Volume(JobStorage):
    """The job's folder is on a volume that both the pod and the holder mount."""

    def __init__(self, root: Root, job_id: str, index: int) -> None:
        self._group = Job.open(root, job_id)
        self._index = index
        self._tidy_at = 0.0
        self._pod_lease = PodLease(self._group, index)

    def enter(self, pod: str, address: Sequence[object]) -> list[Job]:
        # The Job may have been unsuspended by hand before its turn.
        turns.await_turn(self._group, time.sleep)
        self._pod_lease.enter(pod, address, time.sleep)
        return folder.jobs_in_pod(self._group, self._index)

    def lease_state(self) -> str:
        if self._index == 0 and self._group.plan.shape and time.monotonic() > self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDYING_S
            self._forget_absent_nodes()
        return self._pod_lease.lease_state()

    def leave(self, *, is_cut_short: bool) -> None:
        self._pod_lease.leave(is_cut_short=is_cut_short)

    def _forget_absent_nodes(self) -> None:
        """Remove the addresses that pods left behind when they died without warning."""
        for index in folder.indexes_of(self._group)[1:]:
            node = Job.open(self._group.root, node_id(self._group.id, index))
            if not PodLease(self._group, index).present():
                (node.path / "endpoint.json").unlink(missing_ok=True)
