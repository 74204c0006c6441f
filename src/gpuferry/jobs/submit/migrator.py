"""Moves a job that waits on one host of a pool to whichever host frees first."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import Console
from gpuferry.core.model.state import WAITING_STATES, State
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs import index, migration
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import pools
from gpuferry.jobs.submit.pools import Offer

_LONGEST_POLL_S = 0.5
_SETTLING_PAUSE_S = 2
_LONGEST_SEARCH_PAUSE_S = 10


class Migrator:
    """Watches a queued job, and moves it whenever another host could start it now."""

    def __init__(
        self,
        backend: Backend,
        job: KnownJob,
        console: Console,
        offers: Sequence[Offer],
        links: ExitStack,
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self.backend = backend
        self.job = job
        self.notes = Follower(backend.agent, job.id, {}, self._reporter)
        self._console = console
        self._offers = list(offers)
        self._links = links

    def until_started(self) -> None:
        began, said = time.monotonic(), None
        search: Future[Offer | None] | None = None
        while True:
            report = self.notes.run(until_the_end=False, is_patient=True)
            if report.state not in WAITING_STATES or report.started:
                return
            waited_s = time.monotonic() - began
            if report.state == State.QUEUED:
                if said != (said := f"on {self.job.target.name}, {report.reason}"):
                    self._reporter.say(said)
                search = search or self._search(min(waited_s / 20, _LONGEST_SEARCH_PAUSE_S))
            if search and search.done():
                if offer := search.result():
                    self._move_to(offer)
                search = None
            time.sleep(min(0.02 + waited_s / 10, _LONGEST_POLL_S))

    def job_after_any_move(self) -> KnownJob:
        """Return the job that is to run, after settling any move that a signal has interrupted."""
        return migration.try_to_settle(index.load(self.job.id) or self.job, self._reporter)

    def _search(self, pause_s: float) -> "Future[Offer | None]":
        """Look for a free host in a thread, so that a hanging host cannot hide the job's start."""
        found: Future[Offer | None] = Future()
        others = [o for o in self._offers if o.spec.target.place != self.job.target.place]

        def look() -> None:
            time.sleep(pause_s)
            found.set_result(pools.free_among(others))

        in_background(look)
        return found

    def _move_to(self, offer: Offer) -> None:
        name = offer.spec.target.name
        with migration.in_progress(self.job):
            try:
                pools.move(self.job, self.backend.agent, offer, self._console, self._reporter)
            except migration.AlreadyStarted:
                pass
            except FerryError as error:
                self._reporter.warn(f"moving the job to {name} failed: {error.message}")
                self._offers = [each for each in self._offers if each.spec.target.name != name]
            self._settle_move()

    def _settle_move(self) -> None:
        """Settle the move, retrying until the hosts answer, and follow whichever job is to run."""
        while True:
            try:
                settled = migration.settle(index.load(self.job.id) or self.job)
                break
            except FerryError as error:
                self._reporter.warn(
                    f"the job is held until its move can be settled: {error.message}"
                )
                time.sleep(_SETTLING_PAUSE_S)
        if settled.id != self.job.id:
            self._reporter.say(
                f"{settled.target.name} has come free first; the job is now {settled.id} there"
            )
            self.backend = self._links.enter_context(backends.connect(settled.target))
            self.notes = Follower(self.backend.agent, settled.id, {}, self._reporter)
        self.job = settled
