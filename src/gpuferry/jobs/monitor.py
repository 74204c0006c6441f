"""The state of all of a user's targets, kept fresh. Each has one connection and one thread.

Asking the monitor never waits for a host.
"""

import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuferry import backends
from gpuferry.agent.errors import FerryError, LinkLost
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend
from gpuferry.jobs import index
from gpuferry.jobs.catalogue import Catalogue
from gpuferry.jobs.index import KnownJob
from gpuferry.plan.config import LOCAL, Target, UserConfig

_JOBS_EVERY_S = 2
_CLUSTER_EVERY_S = 20  # a scheduler is everybody's
_LONGEST_PAUSE_S = 60
_SILENT_AFTER_S = 8
_FIRST_JOBS, _JOBS_A_TURN = 60, 500
_RECENT_JOBS = 20  # whose targets count as the user's, configured or not


class Host(NamedTuple):
    """As it was last heard."""

    target: Target
    gpus: Sequence[Json] = ()
    queue: Sequence[Json] = ()
    reservations: Sequence[Json] | None = None  # None where there can be none
    is_cluster: bool = False
    heard: float | None = None
    trouble: FerryError | None = None  # why all this may be out of date
    remark: str | None = None

    @property
    def name(self) -> str:
        return self.target.name


class _Station:
    def __init__(self, target: Target, monitor: "Monitor") -> None:
        self._host = Host(target)
        self._monitor = monitor
        self._backend: Backend | None = None
        self._asked_at: float | None = None  # of a question that is still open
        self._surveyed_at = -float(_CLUSTER_EVERY_S)
        self.has_tried = threading.Event()
        threading.Thread(target=self._keep_asking, daemon=True).start()

    @property
    def host(self) -> Host:
        asked_at = self._asked_at
        if self._host.trouble or not asked_at or time.monotonic() - asked_at < _SILENT_AFTER_S:
            return self._host
        return self._host._replace(trouble=LinkLost(f"{self._host.name} does not answer"))

    def backend(self) -> Backend:
        self.has_tried.wait(_SILENT_AFTER_S)
        if (trouble := self.host.trouble) or not self._backend:
            raise trouble or LinkLost(f"{self._host.name} does not answer")
        return self._backend

    def ask(self) -> None:
        if self._backend is None:
            self._backend = backends.connect(self._host.target)
            self._backend.storage.patience_s = 0
        backend, place = self._backend, self._host.target.place
        own = {j.id: j for j in self._monitor.known_jobs if j.is_active and j.target.place == place}
        for report in backend.status(list(own)) if own else ():
            index.update(own[report["id"]], report)
        if not backend.scheduler or time.monotonic() - self._surveyed_at > _CLUSTER_EVERY_S:
            self._host, self._surveyed_at = self._survey(backend), time.monotonic()
        self._host = self._host._replace(heard=time.time(), trouble=None)

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _survey(self, backend: Backend) -> Host:
        host, remarks = Host(self._host.target, is_cluster=bool(backend.scheduler)), list[str]()
        backend.storage.on_trouble = remarks.append
        if not host.is_cluster:
            host = host._replace(queue=backend.queue(), reservations=backend.reservations())
        try:
            host = host._replace(gpus=backend.gpus())
        except LinkLost:
            raise
        except FerryError as error:  # its jobs can be reached all the same
            remarks.append(error.message)
        return host._replace(heard=self._host.heard, remark=next(iter(remarks), None))

    def _keep_asking(self) -> None:
        pause_s = _JOBS_EVERY_S
        while True:
            self._asked_at = time.monotonic()
            try:
                self.ask()
                pause_s = _JOBS_EVERY_S
            except (FerryError, OSError) as error:
                trouble = error if isinstance(error, FerryError) else FerryError(str(error))
                self._host, pause_s = (
                    self._host._replace(trouble=trouble),
                    min(pause_s * 2, _LONGEST_PAUSE_S),
                )
            self._asked_at = None
            self.has_tried.set()
            if self._monitor.is_closed.wait(pause_s):
                return


class Monitor:
    def __init__(self, on: str | None) -> None:
        """Of the target `on`; else of those that are configured, or have had a job of late."""
        user = UserConfig()
        self._catalogue = Catalogue()
        self.is_closed = threading.Event()
        self.known_jobs = self._catalogue.jobs(_FIRST_JOBS)
        self._stations: dict[tuple[str, str], _Station] = {}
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
        self.is_closed.set()
        for station in list(self._stations.values()):
            with suppress(FerryError):
                station.close()

    def hosts(self) -> list[Host]:
        by_address: dict[str, Host] = {}
        for station in list(self._stations.values()):
            by_address.setdefault(station.host.target.address, station.host)
        return list(by_address.values())

    def jobs(self, *, all_of_them: bool = False) -> list[KnownJob]:
        """The active ones first. Without `all_of_them`, old ones appear as they are read."""
        self.known_jobs = self._catalogue.jobs(None if all_of_them else _FIRST_JOBS)
        jobs = self.known_jobs
        if self._only is not None:
            jobs = [job for job in jobs if job.target.place in self._only]
        return [self.marked(job) if job.is_active else job for job in jobs]

    @property
    def count_of_jobs(self) -> int:
        """With those that have not been read yet, where that can be known."""
        return self._catalogue.total if self._only is None else 0

    def marked(self, job: KnownJob) -> KnownJob:
        """As stale, if its host is out of reach."""
        station = self._stations.get(job.target.place)
        if job.is_active and job.report and station and station.host.trouble:
            return job._replace(report={**job.report, "stale": True})
        return job

    def backend(self, target: Target) -> Backend:
        """Its one connection. Raises at once if that is down."""
        return self._station(target).backend()

    def refresh(self, target: Target) -> None:
        """After a change that the user is waiting to see."""
        self.jobs()
        with suppress(FerryError):
            self._station(target).ask()

    def await_first_answers(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for station in list(self._stations.values()):
            station.has_tried.wait(max(deadline - time.monotonic(), 0))

    def _station(self, target: Target) -> _Station:
        with self._adding:
            if target.place not in self._stations:
                self._stations[target.place] = _Station(target, self)
            return self._stations[target.place]

    def _add_targets_of_jobs(self) -> None:
        for number, job in enumerate(self.known_jobs if self._only is None else ()):
            if not job.is_active and number >= _RECENT_JOBS:
                return
            self._station(job.target)

    def _keep_reading(self) -> None:
        while not self.is_closed.wait(_JOBS_EVERY_S):
            self.known_jobs = self._catalogue.jobs(_JOBS_A_TURN)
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
