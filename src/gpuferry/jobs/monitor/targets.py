"""The state of all of a user's targets, kept fresh. Each has one connection and one thread.

Asking the monitor never waits for a host.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuferry.backends.base import Backend
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import in_background
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.monitor.poller import Host, HostPoller
from gpuferry.plan.config import LOCAL, Target, UserConfig

_READING_EVERY_S = _CLOSING_S = 2
_FIRST_JOBS, _JOBS_A_TURN = 60, 500
_RECENT_JOBS = 20  # whose targets count as the user's, configured or not


class Monitor:
    def __init__(self, on: str | None, *, reads_all_first: bool = False) -> None:
        """Of the target `on`; else of those that are configured, or have had a job of late."""
        user = UserConfig()
        self._catalogue = Catalogue()
        self._is_closed = threading.Event()
        self._known_jobs = self._catalogue.jobs(None if reads_all_first else _FIRST_JOBS)
        self._stations: dict[tuple[str, str], HostPoller] = {}
        self._adding = threading.Lock()
        names = [on] if on else [user.default, *user.names[1:]]
        names = [name for name in names if on or name != LOCAL or sys.platform == "linux"]
        targets = [host for name in names for host in user.members(user.target(name))]
        self._only = {target.place for target in targets} if on else None
        for target in targets:
            self._station(target)
        self._add_targets_of_jobs()
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed.set()
        deadline = time.monotonic() + _CLOSING_S
        for closing in [in_background(station.close) for station in list(self._stations.values())]:
            closing.join(max(deadline - time.monotonic(), 0))

    def hosts(self) -> list[Host]:
        by_address: dict[str, Host] = {}
        for station in list(self._stations.values()):
            by_address.setdefault(station.host.target.address, station.host)
        return list(by_address.values())

    def jobs(self, *, all_of_them: bool = False) -> list[KnownJob]:
        """The active ones first. Without `all_of_them`, old ones appear as they are read."""
        self._known_jobs = self._catalogue.jobs(None if all_of_them else _FIRST_JOBS)
        jobs = self._known_jobs
        if self._only is not None:
            jobs = [job for job in jobs if job.target.place in self._only]
        marked = [self.marked(job) if job.is_active else job for job in jobs]
        return sorted(marked, key=lambda job: not job.is_active)

    @property
    def count_of_jobs(self) -> int:
        """With those that have not been read yet, where that can be known."""
        return self._catalogue.total if self._only is None else 0

    def marked(self, job: KnownJob) -> KnownJob:
        """As lost if its folder is gone, and as stale if its host is out of reach."""
        station = self._stations.get(job.target.place)
        if job.is_active and station and job.id in station.lost:
            return station.lost[job.id]
        if job.is_active and job.report and station and station.host.trouble:
            return job._replace(report=job.report._replace(stale=True))
        return job

    def backend(self, target: Target) -> Backend:
        """Its one connection. Raises at once if that is down."""
        return self._station(target).backend()

    def refresh(self, target: Target) -> None:
        """After a change that the user is waiting to see."""
        self.jobs()
        with suppress(FerryError, OSError):
            self._station(target).ask()

    def await_first_answers(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for station in list(self._stations.values()):
            station.has_tried.wait(max(deadline - time.monotonic(), 0))

    def _unsettled_jobs(self) -> list[KnownJob]:
        return [*(job for job in self._known_jobs if job.is_active), *self._catalogue.unconfirmed]

    def _station(self, target: Target) -> HostPoller:
        with self._adding:
            if target.place not in self._stations:
                self._stations[target.place] = HostPoller(target, self._unsettled_jobs)
            return self._stations[target.place]

    def _add_targets_of_jobs(self) -> None:
        for number, job in enumerate(self._known_jobs if self._only is None else ()):
            if not job.is_active and number >= _RECENT_JOBS:
                return
            self._station(job.target)

    def _keep_reading(self) -> None:
        while not self._is_closed.wait(_READING_EVERY_S):
            with suppress(OSError):
                self._known_jobs = self._catalogue.jobs(_JOBS_A_TURN)
            self._add_targets_of_jobs()


def by_model(gpus: Sequence[Json]) -> list[Json]:
    """A cluster's, which are too many to list: how many of each kind are in each state."""
    groups: dict[tuple[str, str], list[str]] = {}
    for gpu in gpus:
        for partition in gpu.get("partitions") or [""]:
            groups.setdefault((partition, gpu["name"]), []).append(gpu["state"])
    return [
        {"partition": partition, "name": name, "total": len(states)}
        | {state: states.count(state) for state in ("free", "broken")}
        for (partition, name), states in sorted(groups.items())
    ]


class Catalogue:
    def __init__(self) -> None:
        self.total = 0  # also those that have not been read yet
        self._loaded: dict[str, tuple[int, KnownJob | None]] = {}  # by file, with its time
        self.unconfirmed: list[KnownJob] = []  # by their hosts
        self._jobs: list[KnownJob] = []
        self._reading = threading.Lock()

    def jobs(self, at_most_new: int | None = None) -> list[KnownJob]:
        """The active ones, and then the newest first. It reads no more files than that."""
        with self._reading, suppress(FileNotFoundError):
            self._catch_up(at_most_new)
        return self._jobs

    def _catch_up(self, at_most_new: int | None) -> None:
        present = {e.name: _time_of(e) for e in os.scandir(index.folder()) if e.name[0] != "."}
        changed = [name for name in present if self._loaded.get(name, (0,))[0] != present[name]]
        if not changed and len(present) == len(self._loaded):
            return
        for name in sorted(changed, key=present.__getitem__, reverse=True)[:at_most_new]:
            self._loaded[name] = present[name], _load(name)
        self._loaded = {name: each for name, each in self._loaded.items() if name in present}
        confirmed = [job for _, job in self._loaded.values() if job and job.report]
        self.unconfirmed = [job for _, job in self._loaded.values() if job and not job.report]
        self._jobs = sorted(confirmed, key=lambda job: (job.is_active, job.submitted), reverse=True)
        self.total = len(present) - len(self._loaded) + len(confirmed)


def _time_of(entry: "os.DirEntry[str]") -> int:
    with suppress(FileNotFoundError):
        return entry.stat().st_mtime_ns
    return 0


def _load(name: str) -> KnownJob | None:
    with suppress(FerryError, OSError, KeyError, TypeError):  # a later release's, or damaged
        return index.load(name.removesuffix(".json"))
    return None
