"""The dispatcher: one for each user and host, for as long as a job of theirs is parked.

It shows the other users what waits, and starts a supervisor for whatever the rule grants. It keeps
nothing that matters, so one that is killed is simply started again.
"""

from __future__ import annotations

import os
import signal
import time
from itertools import islice
from typing import Sequence

from gpuferry.agent import processes
from gpuferry.agent.errors import FerryError
from gpuferry.agent.gpus.model import Report
from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.jobs import UNDERSTOOD, Job, Outcome
from gpuferry.agent.launcher import Forker
from gpuferry.agent.naming import host_name
from gpuferry.agent.root import Root
from gpuferry.agent.sharing import entries, granting, rule, usage
from gpuferry.agent.sharing.board import Board, Waiter, Want
from gpuferry.agent.sharing.custody import HostCustody
from gpuferry.agent.sharing.feeder import Feeder
from gpuferry.agent.sharing.ledger import Ledger, PlaceInLine
from gpuferry.agent.sharing.rule import Card, Grant
from gpuferry.agent.sharing.waitlist import PARKED, Standing, Waitlist
from gpuferry.agent.wakeup import Wakeup

_LEDGER_POLL_S = 0.03  # on local disk
_WAITLIST_POLL_S = 1  # perhaps on a file server; whoever changes it from here also sends a signal
# Only the driver shows work that was started without ferry, and a process that is slow to let go.
_SHORTEST_DRIVER_POLL_S, _LONGEST_DRIVER_POLL_S = 0.1, 3
_FAULT_PATIENCE_S = 60


def dispatch(root: Root) -> None:
    waitlist, wakeup = Waitlist(root), Wakeup(signal.SIGUSR1, signal.SIGCHLD, signal.SIGHUP)
    # Once more after letting go: a job that was parked just then counted on this process.
    while waitlist.has_parked_jobs() and waitlist.dispatcher.take(understands=[*UNDERSTOOD]):
        processes.set_name("ferry-dispatch")
        _Dispatcher(root, waitlist, wakeup).run()
        waitlist.dispatcher.release()


class _Dispatcher:
    def __init__(self, root: Root, waitlist: Waitlist, wakeup: Wakeup) -> None:
        self._root = root
        self._waitlist = waitlist
        self._wakeup = wakeup
        self._ledger = Ledger()
        self._forker = Forker(root)
        self._custody = HostCustody(root, self._forker)
        self._feeders: dict[str, Feeder] = {}
        self._place: PlaceInLine | None = None
        self._shown: object = None
        self._since = time.time()
        self._favoured: dict[str, float] = {}  # since when, by job
        self._held_until: dict[str, float] = {}
        self._report = Report()
        self._driver_poll_s = _SHORTEST_DRIVER_POLL_S
        self._read_at = self._listed_at = self._beat_at = 0.0
        self._standings: dict[str, Standing] = {}
        self._short_since: dict[str, float] = {}

    def run(self) -> None:
        wants: list[Want] = []
        preparing: list[Want] = []
        last_board, is_woken = Board(), True
        while True:
            is_due = time.monotonic() - self._listed_at > _WAITLIST_POLL_S
            if is_woken or is_due:
                self._beat()
                processes.reap_children()
                if not self._waitlist.has_parked_jobs():
                    break
                wants, self._listed_at = self._tend_waitlist(), time.monotonic()
                preparing = self._being_prepared()
            board = self._others()
            if ended := [h for h in last_board.holdings if h not in board.holdings]:
                self._read_at, self._driver_poll_s = 0, _SHORTEST_DRIVER_POLL_S
                if any(holding.uid == os.geteuid() for holding in ended):
                    self._since = time.time()
            has_news = is_woken or is_due or board != last_board or self._is_reading_due()
            has_started = has_news and self._take_turn(wants, preparing, board)
            last_board = board
            is_woken = has_started or self._wakeup.is_signalled_within(_LEDGER_POLL_S)
        if self._place:
            self._place.release()

    def _tend_waitlist(self) -> list[Want]:
        """Look after the sweeps, start trials that need no GPU, and return what waits for one."""
        wants = []
        for want in self._waitlist.wants(PARKED):
            if want.job not in self._feeders and want.job not in self._standings:
                job = self._find(want.job)
                if job and job.plan.sweep:
                    self._feeders[want.job] = Feeder(job, self._custody)
            if feeder := self._feeders.get(want.job):
                feeder.tend()
                want = want._replace(copies=feeder.room)
                if feeder.is_done:
                    self._waitlist.remove(want.job)
                    del self._feeders[want.job]
                elif not want.number:
                    for trial in filter(None, (feeder.next_trial() for _ in range(want.copies))):
                        self._forker.start(trial, again=True)
            if want.number and want.copies and time.monotonic() > self._held_until.get(want.job, 0):
                wants.append(want)
        return wants

    def _being_prepared(self) -> list[Want]:
        """Not one that has just been given its GPUs: it would hide the jobs behind it."""
        leased = {h.job for h in self._others().holdings if h.uid == os.geteuid()}
        wants = granting.being_prepared(self._root, self._waitlist)
        return [want for want in wants if want.job not in leased]

    def _take_turn(self, ready: Sequence[Want], preparing: Sequence[Want], board: Board) -> bool:
        """Whether the waitlist has to be read again."""
        if not ready:
            self._show(self._as_waiter([]))
            return False
        grants, cards = self._decide(ready, preparing, board)
        if grants or self._is_reading_due():
            self._read_driver()  # after the ledger, so it shows what a lapsed lease left running
            later = self._others()
            ended = [holding for holding in board.holdings if holding not in later.holdings]
            board = later._replace(holdings=[*later.holdings, *ended])
            grants, cards = self._decide(ready, preparing, board)
        if [grant for grant in grants if self._act_on(grant, cards)]:
            return True
        if grants:  # rivals that both withdrew must not meet again
            time.sleep(os.urandom(1)[0] / 255 * _LEDGER_POLL_S)
        self._fail_those_without_gpus(ready, cards)
        self._post_standings(ready, board, cards)
        return False

    def _decide(
        self, ready: Sequence[Want], preparing: Sequence[Want], board: Board
    ) -> tuple[list[Grant], list[Card]]:
        cards = usage.cards(self._report.gpus, board)
        wants = granting.in_turn(ready, preparing, board, cards)
        grants, favoured = granting.own_part(board, cards, self._as_waiter(wants))
        known = {want.job: self._favoured[want.job] for want in wants if want.job in self._favoured}
        self._favoured = {**{job_id: time.time() for _, job_id in favoured}, **known}
        self._show(self._as_waiter(wants))
        return grants, cards

    def _as_waiter(self, wants: Sequence[Want]) -> Waiter:
        return granting.as_waiter(wants, self._since, min(self._favoured.values(), default=None))

    def _act_on(self, grant: Grant, cards: Sequence[Card]) -> bool:
        """False if a rival was quicker."""
        feeder = self._feeders.get(grant.want.job)
        job = feeder.peek() if feeder else self._find(grant.want.job)
        if job and not feeder and (job.task.supervisor.is_held() or job.holds()):
            self._held_until[job.id] = time.monotonic() + 1  # it is being moved to another host
            return True
        if not job:
            return True
        named = grant._replace(want=grant.want._replace(job=job.id))
        if not (lease := granting.lease(self._ledger, named, cards)):
            return False
        if feeder:
            feeder.next_trial()
        self._waitlist.unpark(job.id)
        self._favoured.pop(grant.want.job, None)
        gpus = [gpu for gpu in self._report.gpus if gpu.uuid in grant.gpus]
        self._forker.start_with(job, lease, gpus)
        os.close(lease.lock)
        self._since = time.time()
        return True

    def _find(self, job_id: str) -> Job | None:
        """If it still has to run. Otherwise it leaves the list."""
        try:
            if (job := Job(self._root, job_id)).state().is_active:
                return job
        except FerryError:
            pass
        self._waitlist.remove(job_id)
        return None

    def _others(self) -> Board:
        board = self._ledger.board()
        return board.without(self._place.name) if self._place else board

    def _show(self, waiter: Waiter) -> None:
        if self._place and not self._place.exists():  # the ledger was swept
            self._place.release()
            self._place, self._shown = None, None
        if self._shown != waiter and (waiter.wants or self._place):
            self._place = self._place or self._ledger.join_line()
            self._place.show(waiter)
            self._shown = waiter

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at > entries.SILENCE_S / 8:
            self._beat_at = time.monotonic()
            self._waitlist.dispatcher.beat()
            if self._place:
                self._place.beat()

    def _is_reading_due(self) -> bool:
        return time.monotonic() - self._read_at > self._driver_poll_s

    def _read_driver(self) -> None:
        self._report = granting.await_report(Reading(), self._beat)
        self._read_at = time.monotonic()
        self._driver_poll_s = min(self._driver_poll_s * 3, _LONGEST_DRIVER_POLL_S)

    def _fail_those_without_gpus(self, wants: Sequence[Want], cards: Sequence[Card]) -> None:
        working, now = {card.uuid for card in cards}, time.monotonic()
        short = [want for want in wants if len(working.intersection(want.candidates)) < want.number]
        self._short_since = {want.job: self._short_since.get(want.job, now) for want in short}
        problem = self._report.fault or "too few of them can be used"
        failure = Outcome("failed", None, f"the GPUs of {host_name()} have failed: {problem}")
        for job_id, since in self._short_since.items():
            if now - since > _FAULT_PATIENCE_S and (job := self._find(job_id)):
                feeder = self._feeders.get(job_id)
                for doomed in iter(feeder.next_trial, None) if feeder else [job]:
                    self._custody.declare(doomed, failure)

    def _post_standings(self, wants: Sequence[Want], board: Board, cards: Sequence[Card]) -> None:
        places: dict[str, int] = {}
        line = rule.order(board.joined_by(self._as_waiter(wants)), cards)
        for place, (uid, want) in enumerate(islice(line, entries.MAX_COPIES), 1):
            if uid == os.geteuid():
                places.setdefault(want.job, place)
                if len(places) == len(wants):
                    break
        reasons: dict[object, str] = {}
        standings = {}
        for want in wants:
            kind = (*want.candidates, want.number, want.share_mib, want.limit_s)
            if kind not in reasons:
                reasons[kind] = usage.why_waiting(want, self._report.gpus, board)
                if self._report.fault:
                    reasons[kind] = f"waiting for the GPUs to recover: {self._report.fault}"
            standings[want.job] = Standing(places.get(want.job), reasons[kind])
        if standings != self._standings:
            self._standings = standings
            self._waitlist.post(standings)
