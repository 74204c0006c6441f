"""Which pod has an index of a job. Kubernetes can start a second while the first still runs.

pods/INDEX/N        the Nth pod to have it; the file's time is its heartbeat
pods/INDEX/N.left   that pod has stopped, or has been given up, and may write no more
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any, Callable, NamedTuple, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.schedulers.kubernetes import folder, retention
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files, records

WANTED, REPLACED, OVER = "wanted", "replaced", "over"

_BEAT_S = 1


class LeaseHolder(NamedTuple):
    pod: str
    door: Sequence[Any]  # its address and port
    number: int = 0
    heard: float = 0
    left: float | None = None
    is_cut_short: bool = False


class PodLease:
    def __init__(self, group: Job, index: int) -> None:
        self._folder = folder.folder_of(group) / str(index)
        self._served = folder.served_by(group, index)
        self._silence_s = peers.silence_s(group)
        self._holder_started = retention.holder_started()
        self._own = 0
        self._beat_at = 0.0

    def tenants(self) -> list[LeaseHolder]:
        """The latest last."""
        numbers = sorted(map(int, filter(str.isdigit, files.names_in(self._folder))))
        return list(filter(None, map(self._tenant, numbers)))

    def present(self) -> LeaseHolder | None:
        """The one that may be running the job."""
        return next((each for each in self.tenants() if self._is_present(each, time.time())), None)

    def enter(self, pod: str, door: Sequence[object], sleep: Callable[[float], None]) -> None:
        """Returns once every earlier one has left or fallen silent. Twice does no harm."""
        files.private_folder(self._folder)
        while not (own := next((t for t in self.tenants() if t.pod == pod), None)):
            number = max((tenant.number for tenant in self.tenants()), default=0) + 1
            records.create(self._folder / str(number), {"pod": pod, "door": door})
        self._own = own.number
        for earlier in range(1, own.number):
            # By the time of its own heartbeat, since a file server has a clock of its own.
            while self._is_present(self._tenant(earlier), (self._tenant(own.number) or own).heard):
                self._beat()
                sleep(0.2)
            self.give_up(earlier)

    def standing(self) -> str:
        """Asking keeps up the heartbeat."""
        self._beat()
        if not self._served.exists() or not self._served.status().is_active:
            return OVER
        is_replaced = str(self._own + 1) in files.names_in(self._folder)
        return REPLACED if is_replaced or self.has_left() else WANTED

    def has_left(self) -> bool:
        return f"{self._own}.left" in files.names_in(self._folder)

    def leave(self, *, is_cut_short: bool) -> None:
        with suppress(OSError):  # it then falls silent
            records.create(self._folder / f"{self._own}.left", {"is_cut_short": is_cut_short})

    def give_up(self, number: int) -> None:
        records.create(self._folder / f"{number}.left", {"is_cut_short": True})

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at >= _BEAT_S:
            self._beat_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._folder / str(self._own))

    def _is_present(self, tenant: LeaseHolder | None, now: float) -> bool:
        if tenant is None or tenant.left:
            return False
        # No pod could be heard while there was no holder.
        return now - max(tenant.heard, self._holder_started) < self._silence_s

    def _tenant(self, number: int) -> LeaseHolder | None:
        path, farewell = self._folder / str(number), self._folder / f"{number}.left"
        if not (record := records.read(path)):  # opening it also makes NFS look at its time anew
            return None
        tenant = LeaseHolder(record["pod"], record["door"], number, path.stat().st_mtime)
        if parting := records.read(farewell):
            return tenant._replace(left=farewell.stat().st_mtime, **parting)
        return tenant
