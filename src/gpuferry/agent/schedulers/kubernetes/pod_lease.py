"""Lets one pod at a time run each index of an Indexed Job, since Kubernetes can start a second.

pods/INDEX/N        the Nth pod's name and address (`door`); the file's time is its heartbeat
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


class PodRecord(NamedTuple):
    """One pod that has or had the lease."""

    pod: str
    address: Sequence[Any]  # the IP address and port of its `PodServer`
    number: int = 0
    heard: float = 0
    left: float | None = None
    is_cut_short: bool = False  # it left or fell silent before its work was done


class PodLease:
    """Makes sure that only one pod at a time runs an index and writes to its folder."""

    def __init__(self, group: Job, index: int) -> None:
        self._folder = folder.folder_of(group) / str(index)
        self._served = folder.served_by(group, index)
        self._silence_s = peers.silence_s(group)
        self._holder_started = retention.holder_started()
        self._own = 0
        self._beat_at = 0.0

    def pods(self) -> list[PodRecord]:
        """Return every pod that has had the lease, the latest last."""
        numbers = sorted(map(int, filter(str.isdigit, files.names_in(self._folder))))
        return list(filter(None, map(self._record, numbers)))

    def present(self) -> PodRecord | None:
        """Return the pod that may be running the job now."""
        return next((each for each in self.pods() if self._is_present(each, time.time())), None)

    def enter(self, pod: str, address: Sequence[object], sleep: Callable[[float], None]) -> None:
        """Take the lease once every earlier pod has left or fallen silent. Repeating it is safe."""
        files.private_folder(self._folder)
        while not (own := next((t for t in self.pods() if t.pod == pod), None)):
            number = max((record.number for record in self.pods()), default=0) + 1
            records.create(self._folder / str(number), {"pod": pod, "door": address})
        self._own = own.number
        for earlier in range(1, own.number):
            # Measured against this pod's heartbeat, since a file server has its own clock.
            while self._is_present(self._record(earlier), (self._record(own.number) or own).heard):
                self._beat()
                sleep(0.2)
            self.give_up(earlier)

    def lease_state(self) -> str:
        """Renew the heartbeat, and say whether this pod is WANTED, REPLACED, or the job is OVER."""
        self._beat()
        if not self._served.exists() or not self._served.status().is_active:
            return OVER
        is_replaced = str(self._own + 1) in files.names_in(self._folder)
        return REPLACED if is_replaced or self.has_left() else WANTED

    def has_left(self) -> bool:
        return f"{self._own}.left" in files.names_in(self._folder)

    def leave(self, *, is_cut_short: bool) -> None:
        with suppress(OSError):  # without the record, the lease lapses with the heartbeat
            records.create(self._folder / f"{self._own}.left", {"is_cut_short": is_cut_short})

    def give_up(self, number: int) -> None:
        records.create(self._folder / f"{number}.left", {"is_cut_short": True})

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at >= _BEAT_S:
            self._beat_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._folder / str(self._own))

    def _is_present(self, record: PodRecord | None, now: float) -> bool:
        if record is None or record.left:
            return False
        # No pod could be heard while there was no holder.
        return now - max(record.heard, self._holder_started) < self._silence_s

    def _record(self, number: int) -> PodRecord | None:
        path, left_file = self._folder / str(number), self._folder / f"{number}.left"
        if not (stored := records.read(path)):  # opening it also makes NFS refresh its mtime
            return None
        record = PodRecord(stored["pod"], stored["door"], number, path.stat().st_mtime)
        if departure := records.read(left_file):
            return record._replace(left=left_file.stat().st_mtime, **departure)
        return record
