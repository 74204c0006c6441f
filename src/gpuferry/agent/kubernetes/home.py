"""Where a pod's job has its folder: on a volume that the pod has mounted, or with the holder."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Sequence

from gpuferry.agent.jobs import Job
from gpuferry.agent.kubernetes import ticket
from gpuferry.agent.kubernetes.tenancy import Tenancy
from gpuferry.agent.root import Root


class Home(ABC):
    @abstractmethod
    def enter(self, pod: str, door: Sequence[object]) -> list[Job]:
        """Take the pod's index, once no other has it. Returns the pod's charges."""

    def unpack(self) -> None:
        """Make ready whatever they start from."""
        return

    @abstractmethod
    def standing(self) -> str:
        """One of `tenancy`'s. To be asked at least every few seconds."""

    def flush(self) -> None:
        """Returns when what the job has written so far is safe from the pod's end."""
        return

    @abstractmethod
    def leave(self, *, is_cut_short: bool) -> None:
        """Once the job's processes have ended."""


class Volume(Home):
    def __init__(self, root: Root, job_id: str, index: int) -> None:
        self._group = Job(root, job_id)
        self._index = index
        self._tenancy = Tenancy(self._group, index)

    def enter(self, pod: str, door: Sequence[object]) -> list[Job]:
        self._tenancy.enter(pod, door, time.sleep)
        return [Job(self._group.root, name) for name in ticket.charges_of(self._group, self._index)]

    def standing(self) -> str:
        return self._tenancy.standing()

    def leave(self, *, is_cut_short: bool) -> None:
        self._tenancy.leave(is_cut_short=is_cut_short)
