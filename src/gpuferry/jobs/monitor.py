"""Keeps the state of all of a user's targets fresh, for `top` and `ui`.

Each target has one connection and one thread, so asking the monitor never waits for a host.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.gpu import DRIVER_TIME_LIMIT_S
from gpuferry.core.model.plan import HOST
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import in_background
from gpuferry.core.system.waiting import duration_s
from gpuferry.jobs import index, pool_sweeps, status
from gpuferry.jobs.index import KnownJob
from gpuferry.link.ssh import SshTransport
from gpuferry.plan.config import LOCAL, Target, UserConfig

_EVERY_S, _CLUSTER_EVERY_S = 2, 10  # poll a shared scheduler less often
_LONGEST_PAUSE_S = 30
_AFTER_A_REFUSAL_S = duration_s("refusal-pause", 180)  # since failed logins get an address banned
_SILENT_AFTER_S = duration_s("silent-host", 8)
_REFRESH_S = 1
_READING_EVERY_S = _CLOSING_S = 2
_FIRST_JOBS, _JOBS_A_TURN = 60, 500
_RECENT_JOBS = 20  # the targets of this many recent jobs are watched, configured or not


class Host(NamedTuple):
    """A target's state as of its last answer."""

    target: Target
    gpus: Sequence[Json] = ()
    last_gpus: Sequence[Json] = ()  # `gpus`, or the last good reading if they are unreadable now
    queue: Sequence[Json] = ()
    reservations: Sequence[Json] | None = None  # None if the target takes no reservations
    is_cluster: bool = False
    heard: float | None = None
    trouble: FerryError | None = None  # why all this may be out of date
    remark: str | None = None

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def is_overdue(self) -> bool:
        """Whether the host's next answer is late, even if only because its GPU driver is slow."""
        every_s = _CLUSTER_EVERY_S if self.is_cluster else _EVERY_S
        return bool(self.heard and time.time() - self.heard > 2 * every_s + _SILENT_AFTER_S)


class HostPoller:
    """Polls one host over one connection, in a thread of its own."""

    def __init__(self, target: Target, unsettled_jobs: Callable[[], list[KnownJob]]) -> None:
        self.has_tried = threading.Event()
        self.lost: dict[str, KnownJob] = {}  # jobs found lost, which the index may not record
        self._host = Host(target)
        self._unsettled_jobs = unsettled_jobs
        self._backend: Backend | None = None
        self._answer_due = math.inf
        self._asking = threading.Lock()
        self._has_spoken, self._is_closed = threading.Event(), threading.Event()
        in_background(self._keep_asking)

    @property
    def host(self) -> Host:
        if self._host.trouble or time.monotonic() < self._answer_due:
            return self._host
        return self._host._replace(trouble=LinkLost(f"{self._host.name} does not answer"))

    def backend(self) -> Backend:
        self._has_spoken.wait(_SILENT_AFTER_S)
        if (trouble := self.host.trouble) or not (backend := self._backend):
            trouble = trouble or LinkLost(f"{self._host.name} does not answer")
            raise LinkLost(trouble.message, trouble.hint)
        return backend

    def ask(self) -> None:
        """Poll the host. Polls take turns, or an older answer could land last."""
        with self._asking:
            try:
                self._answer_due = time.monotonic() + _SILENT_AFTER_S
                backend = self._backend = self._backend or self._connect()
                self._ask_about_jobs(backend)
                self._has_spoken.set()
                # Two of the next calls read the GPU driver, which may hang.
                self._answer_due += 2 * DRIVER_TIME_LIMIT_S
                self._host = self._read_host(backend)
            finally:
                self._answer_due = math.inf

    def close(self) -> None:
        self._is_closed.set()
        self._hang_up()

    def _connect(self) -> Backend:
        backend = backends.connect(self._host.target)
        backend.link.patience_s = 0
        return backend

    def _hang_up(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            with suppress(FerryError):
                backend.close()

    def _ask_about_jobs(self, backend: Backend) -> None:
        own = [job for job in self._unsettled_jobs() if job.target.place == self._host.target.place]
        answered = status.ask(backend, own) if own or backend.scheduler == HOST else ()
        self.lost = {j.id: j for j in answered if j.report and j.report.state == State.LOST}

    def _read_host(self, backend: Backend) -> Host:
        host, remarks = Host(self._host.target, is_cluster=backend.scheduler != HOST), list[str]()
        backend.link.on_trouble = remarks.append
        try:
            if not host.is_cluster:
                host = host._replace(queue=backend.queue(), reservations=backend.reservations())
            host = host._replace(gpus=backend.gpus())
        except LinkLost:
            raise
        except FerryError as error:  # the host's jobs can still be reached
            remarks.append(error.message)
        last_gpus = host.gpus or (self._host.last_gpus if remarks else ())
        return host._replace(
            last_gpus=last_gpus, heard=time.time(), remark=next(iter(remarks), None)
        )

    def _keep_asking(self) -> None:
        pause_s = 0.0
        while not self._is_closed.wait(pause_s):
            try:
                self.ask()
                pause_s = _CLUSTER_EVERY_S if self._host.is_cluster else _EVERY_S
            except Exception as error:
                trouble = error if isinstance(error, FerryError) else FerryError(repr(error))
                self._host = self._host._replace(trouble=trouble)
                self._hang_up()
                pause_s = min(pause_s * 2 or _EVERY_S, _LONGEST_PAUSE_S)
                pause_s = pause_s if isinstance(error, LinkLost) else _AFTER_A_REFUSAL_S
            self._has_spoken.set()
            self.has_tried.set()


class Monitor:
    def __init__(self, on: str | None, *, reads_all_first: bool = False) -> None:
        """Watch the target `on`, or else those that are configured or have had a recent job."""
        SshTransport.is_unattended = True
        user = UserConfig()
        self._index = _IndexCache()
        self._is_closed = threading.Event()
        self._index.catch_up(None if reads_all_first else _FIRST_JOBS)
        self._pollers: dict[tuple[str, str], HostPoller] = {}
        self._adding = threading.Lock()
        names = [on] if on else [user.default, *user.names[1:]]
        names = [name for name in names if on or name != LOCAL or sys.platform == "linux"]
        targets = [host for name in names for host in user.members(user.target(name))]
        self._only = {target.place for target in targets} if on else None
        for target in targets:
            self._poller(target)
        self._add_targets_of_jobs()
        in_background(self._keep_reading)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed.set()
        deadline = time.monotonic() + _CLOSING_S
        for closing in [in_background(poller.close) for poller in list(self._pollers.values())]:
            closing.join(max(deadline - time.monotonic(), 0))

    def hosts(self) -> list[Host]:
        by_address: dict[str, Host] = {}
        for poller in list(self._pollers.values()):
            by_address.setdefault(poller.host.target.address, poller.host)
        return list(by_address.values())

    def jobs(self, *, all_of_them: bool = False) -> list[KnownJob]:
        """Return the jobs, active ones first. Without `all_of_them`, old ones load gradually."""
        self._index.catch_up(None if all_of_them else _FIRST_JOBS)
        jobs = self._index.jobs
        if self._only is not None:
            jobs = [job for job in jobs if job.target.place in self._only]
        return sorted(pool_sweeps.folded(jobs, self.marked), key=lambda job: not job.is_active)

    @property
    def count_of_jobs(self) -> int:
        """The number of jobs, unread ones included; or 0 where that cannot be known."""
        return self._index.total if self._only is None else 0

    def marked(self, job: KnownJob) -> KnownJob:
        """Mark the job lost if its folder is gone, and stale if its host is out of reach."""
        if job.is_active and (poller := self._pollers.get(job.target.place)):
            if job.id in poller.lost:
                return poller.lost[job.id]
            if job.report and poller.host.trouble:
                return job._replace(report=job.report._replace(stale=True))
        return job

    def backend(self, target: Target) -> Backend:
        """Return the target's one connection. Raise at once if that is down."""
        return self._poller(target).backend()

    def refresh(self, target: Target) -> None:
        """Poll the target now, after a change that the user wants to see. Wait only a little."""

        def poll() -> None:
            self._index.catch_up(_FIRST_JOBS)
            with suppress(FerryError, OSError):
                self._poller(target).ask()

        in_background(poll).join(_REFRESH_S)

    def await_first_answers(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for poller in list(self._pollers.values()):
            poller.has_tried.wait(max(deadline - time.monotonic(), 0))

    def _unsettled_jobs(self) -> list[KnownJob]:
        return [*(job for job in self._index.jobs if job.is_active), *self._index.unconfirmed]

    def _poller(self, target: Target) -> HostPoller:
        with self._adding:
            if target.place not in self._pollers:
                self._pollers[target.place] = HostPoller(target, self._unsettled_jobs)
            return self._pollers[target.place]

    def _add_targets_of_jobs(self) -> None:
        for number, job in enumerate(self._index.jobs if self._only is None else ()):
            if not job.is_active and number >= _RECENT_JOBS:
                return
            self._poller(job.target)

    def _keep_reading(self) -> None:
        while not self._is_closed.wait(_READING_EVERY_S):
            with suppress(OSError):
                self._index.catch_up(_JOBS_A_TURN)
            self._add_targets_of_jobs()


class _IndexCache:
    """The index in memory. It reads only the files that have changed."""

    def __init__(self) -> None:
        self.jobs: list[KnownJob] = []  # active and then newest first
        self.unconfirmed: list[KnownJob] = []  # jobs that no host has confirmed
        self.total = 0  # the number of jobs, including those not read yet
        self._loaded: dict[str, tuple[int, KnownJob | None]] = {}  # (mtime, job) by file name
        self._reading = threading.Lock()

    def catch_up(self, at_most_new: int | None) -> None:
        """Read the files that have changed, the newest first, up to `at_most_new`."""
        with self._reading, suppress(FileNotFoundError):
            present = {e.name: _time_of(e) for e in os.scandir(index.folder()) if e.name[0] != "."}
            changed = [name for name in present if self._loaded.get(name, (0,))[0] != present[name]]
            if not changed and len(present) == len(self._loaded):
                return
            for name in sorted(changed, key=present.__getitem__, reverse=True)[:at_most_new]:
                self._loaded[name] = present[name], _load(name)
            self._loaded = {name: each for name, each in self._loaded.items() if name in present}
            confirmed = [job for _, job in self._loaded.values() if job and job.report]
            self.unconfirmed = [job for _, job in self._loaded.values() if job and not job.report]
            self.jobs = sorted(confirmed, key=lambda j: (j.is_active, j.submitted), reverse=True)
            self.total = len(present) - len(self._loaded) + len(confirmed)


def _time_of(entry: "os.DirEntry[str]") -> int:
    with suppress(FileNotFoundError):
        return entry.stat().st_mtime_ns
    return 0


def _load(name: str) -> KnownJob | None:
    with suppress(FerryError, OSError, KeyError, TypeError):  # newer format, or damaged file
        return index.load(name.removesuffix(".json"))
    return None
