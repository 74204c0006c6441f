"""One host, asked again and again over one connection, in a thread of its own."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.gpu import DRIVER_TIME_LIMIT_S
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.core.system.records import Json
from gpuferry.jobs import status
from gpuferry.jobs.index import KnownJob
from gpuferry.plan.config import Target

_EVERY_S, _CLUSTER_EVERY_S = 2, 10  # a scheduler is everybody's
_LONGEST_PAUSE_S = 30
_AFTER_A_REFUSAL_S = 180  # since failed logins get an address banned
_SILENT_AFTER_S = 8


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


class HostPoller:
    def __init__(self, target: Target, unsettled_jobs: Callable[[], list[KnownJob]]) -> None:
        self.has_tried = threading.Event()
        self.lost: dict[str, KnownJob] = {}  # which the index does not record
        self._host = Host(target)
        self._unsettled_jobs = unsettled_jobs
        self._backend: Backend | None = None
        self._answer_due = math.inf
        self._asking = threading.Lock()
        self._has_spoken, self._is_closed = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_asking, daemon=True).start()

    @property
    def host(self) -> Host:
        if self._host.trouble or time.monotonic() < self._answer_due:
            return self._host
        return self._host._replace(trouble=LinkLost(f"{self._host.name} does not answer"))

    def backend(self) -> Backend:
        self._has_spoken.wait(_SILENT_AFTER_S)
        if (trouble := self.host.trouble) or not (backend := self._backend):
            raise trouble or LinkLost(f"{self._host.name} does not answer")
        return backend

    def ask(self) -> None:
        """One at a time, or an older answer could land last."""
        with self._asking:
            try:
                self._answer_due = time.monotonic() + _SILENT_AFTER_S
                backend = self._backend = self._backend or self._connect()
                self._ask_about_jobs(backend)
                self._has_spoken.set()
                self._answer_due += DRIVER_TIME_LIMIT_S  # for a driver that hangs
                self._host = self._survey(backend)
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
        answered = status.ask(backend, own) if own or not backend.scheduler else ()
        self.lost = {j.id: j for j in answered if j.report and j.report.state == State.LOST}

    def _survey(self, backend: Backend) -> Host:
        host, remarks = Host(self._host.target, is_cluster=bool(backend.scheduler)), list[str]()
        backend.link.on_trouble = remarks.append
        try:
            if not host.is_cluster:
                host = host._replace(queue=backend.queue(), reservations=backend.reservations())
            host = host._replace(gpus=backend.gpus())
        except LinkLost:
            raise
        except FerryError as error:  # its jobs can be reached all the same
            remarks.append(error.message)
        return host._replace(heard=time.time(), remark=next(iter(remarks), None))

    def _keep_asking(self) -> None:
        pause_s = 0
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
