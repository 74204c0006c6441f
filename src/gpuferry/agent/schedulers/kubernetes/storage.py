"""Where a pod's job has its folder: on a volume that the pod has mounted, or with the holder."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Sequence

from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.schedulers.kubernetes.pod_lease import PodLease
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.topology import node_id

_TIDYING_S = 5


class JobStorage(ABC):
    @abstractmethod
    def enter(self, pod: str, door: Sequence[object]) -> list[Job]:
        """Take the pod's index, once no other has it. Returns the pod's charges."""

    def unpack(self) -> None:
        """Make ready whatever they start from."""
        return

    @abstractmethod
    def standing(self) -> str:
        """One of `pod_lease`'s. To be asked at least every few seconds."""

    def flush(self) -> None:
        """Returns when what the job has written so far is safe from the pod's end."""
        return

    def expect_end(self) -> None:
        """Time is short, and is to be kept for what the job saves now."""
        return

    @abstractmethod
    def leave(self, *, is_cut_short: bool) -> None:
        """Once the job's processes have ended."""


class Volume(JobStorage):
    def __init__(self, root: Root, job_id: str, index: int) -> None:
        self._group = Job.open(root, job_id)
        self._index = index
        self._tidy_at = 0.0
        self._pod_lease = PodLease(self._group, index)

    def enter(self, pod: str, door: Sequence[object]) -> list[Job]:
        self._pod_lease.enter(pod, door, time.sleep)
        return [
            Job.open(self._group.root, name) for name in folder.charges_of(self._group, self._index)
        ]

    def standing(self) -> str:
        if self._index == 0 and self._group.plan.shape and time.monotonic() > self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDYING_S
            self._forget_absent_nodes()
        return self._pod_lease.standing()

    def leave(self, *, is_cut_short: bool) -> None:
        self._pod_lease.leave(is_cut_short=is_cut_short)

    def _forget_absent_nodes(self) -> None:
        """A pod that died without warning has left its address behind."""
        for index in folder.indexes_of(self._group)[1:]:
            node = Job.open(self._group.root, node_id(self._group.id, index))
            if not PodLease(self._group, index).present():
                (node.path / "endpoint.json").unlink(missing_ok=True)
