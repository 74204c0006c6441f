"""The dispatcher: one for each user and host, for as long as a job of theirs is parked.

It shows the other users what waits, and starts a supervisor for whatever the rule grants. It keeps
nothing that matters, so one that is killed is simply started again.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from functools import partial
from itertools import islice
from typing import Sequence

from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.queue import entries, granting, occupancy, rule
from gpuferry.agent.queue.ledger import Lease, Ledger, PlaceInLine
from gpuferry.agent.queue.rule import GpuState, Grant
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request, UserQueue
from gpuferry.agent.queue.waitlist import PARKED, Standing, Waitlist
from gpuferry.agent.run import runner
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import DirectSpawner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watchdog import FirstRun
from gpuferry.agent.schedulers.host.allocation import HostAllocation
from gpuferry.agent.schedulers.host.controller import HostJobController
from gpuferry.agent.store import endings
from gpuferry.agent.store.jobs import UNDERSTOOD, Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.gpu import Gpu, Report
from gpuferry.core.model.state import Outcome, State, Status
from gpuferry.core.system import files, processes
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.wakeup import Wakeup

_LEDGER_POLL_S = 0.03  # on local disk
_WAITLIST_POLL_S = 1  # perhaps on a file server; whoever changes it from here also sends a signal
# Only the driver shows work that was started without ferry, and a process that is slow to let go.
_SHORTEST_DRIVER_POLL_S, _LONGEST_DRIVER_POLL_S = 0.1, 3
_FAULT_PATIENCE_S = 60


def dispatch(root: Root, spawner: DirectSpawner) -> None:
    waitlist, wakeup = Waitlist(root), Wakeup(signal.SIGUSR1, signal.SIGCHLD, signal.SIGHUP)
    # Once more after letting go: a job that was parked just then counted on this process.
    while waitlist.has_parked_jobs() and waitlist.dispatcher.take(understands=[*UNDERSTOOD]):
        processes.set_name("ferry-dispatch")
        _Dispatcher(root, spawner, waitlist, wakeup).run()
        waitlist.dispatcher.release()


def _supervise_granted(
    root: Root, job_id: str, spawner: DirectSpawner, lease: Lease, gpus: list[Gpu]
) -> None:
    job = Job.open(root, job_id)
    new_allocation = partial(HostAllocation, spawner=spawner, granted=(lease, gpus))
    runner.serve(job, lambda wakeup: Supervisor(job, wakeup, new_allocation))


class _Dispatcher:
    def __init__(
        self, root: Root, spawner: DirectSpawner, waitlist: Waitlist, wakeup: Wakeup
    ) -> None:
        self._root = root
        self._waitlist = waitlist
        self._wakeup = wakeup
        self._ledger = Ledger()
        self._spawner = spawner
        self._controller = HostJobController(root, self._spawner)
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
        wants: list[Request] = []
        preparing: list[Request] = []
        last_board, is_woken = LedgerSnapshot(), True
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

    def _tend_waitlist(self) -> list[Request]:
        """Look after the sweeps, start trials that need no GPU, and return what waits for one."""
        wants = []
        for want in self._waitlist.wants(PARKED):
            if want.job not in self._feeders and want.job not in self._standings:
                job = self._find(want.job)
                if job and job.plan.sweep:
                    self._feeders[want.job] = Feeder(job, self._controller)
            if feeder := self._feeders.get(want.job):
                feeder.tend()
                want = want._replace(copies=feeder.room)
                if feeder.is_done:
                    self._waitlist.remove(want.job)
                    del self._feeders[want.job]
                elif not want.number:
                    for trial in filter(None, (feeder.next_trial() for _ in range(want.copies))):
                        self._spawner.start(trial, again=True)
            if want.number and want.copies and time.monotonic() > self._held_until.get(want.job, 0):
                wants.append(want)
        return wants

    def _being_prepared(self) -> list[Request]:
        """Not one that has just been given its GPUs: it would hide the jobs behind it."""
        leased = {h.job for h in self._others().holdings if h.uid == os.geteuid()}
        wants = granting.being_prepared(self._root, self._waitlist)
        return [want for want in wants if want.job not in leased]

    def _take_turn(
        self, ready: Sequence[Request], preparing: Sequence[Request], board: LedgerSnapshot
    ) -> bool:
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
        self, ready: Sequence[Request], preparing: Sequence[Request], board: LedgerSnapshot
    ) -> tuple[list[Grant], list[GpuState]]:
        cards = occupancy.cards(self._report.gpus, board)
        wants = granting.in_turn(ready, preparing, board, cards)
        grants, favoured = granting.own_part(board, cards, self._as_waiter(wants))
        known = {want.job: self._favoured[want.job] for want in wants if want.job in self._favoured}
        self._favoured = {**{job_id: time.time() for _, job_id in favoured}, **known}
        self._show(self._as_waiter(wants))
        return grants, cards

    def _as_waiter(self, wants: Sequence[Request]) -> UserQueue:
        return granting.as_waiter(wants, self._since, min(self._favoured.values(), default=None))

    def _act_on(self, grant: Grant, cards: Sequence[GpuState]) -> bool:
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
        supervise = partial(_supervise_granted, self._root, job.id, self._spawner, lease, gpus)
        self._spawner.start_holding(job, FirstRun(supervise, lease.lock))
        os.close(lease.lock)
        self._since = time.time()
        return True

    def _find(self, job_id: str) -> Job | None:
        """If it still has to run. Otherwise it leaves the list."""
        try:
            if (job := Job.open(self._root, job_id)).status().is_active:
                return job
        except FerryError:
            pass
        self._waitlist.remove(job_id)
        return None

    def _others(self) -> LedgerSnapshot:
        board = self._ledger.board()
        return board.without(self._place.name) if self._place else board

    def _show(self, waiter: UserQueue) -> None:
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

    def _fail_those_without_gpus(self, wants: Sequence[Request], cards: Sequence[GpuState]) -> None:
        working, now = {card.uuid for card in cards}, time.monotonic()
        short = [want for want in wants if len(working.intersection(want.candidates)) < want.number]
        self._short_since = {want.job: self._short_since.get(want.job, now) for want in short}
        problem = self._report.fault or "too few of them can be used"
        failure = Outcome(State.FAILED, None, f"the GPUs of {host_name()} have failed: {problem}")
        for job_id, since in self._short_since.items():
            if now - since > _FAULT_PATIENCE_S and (job := self._find(job_id)):
                feeder = self._feeders.get(job_id)
                for doomed in iter(feeder.next_trial, None) if feeder else [job]:
                    self._controller.declare(doomed, failure)

    def _post_standings(
        self, wants: Sequence[Request], board: LedgerSnapshot, cards: Sequence[GpuState]
    ) -> None:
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
                reasons[kind] = occupancy.why_waiting(want, self._report.gpus, board)
                if self._report.fault:
                    reasons[kind] = f"waiting for the GPUs to recover: {self._report.fault}"
            standings[want.job] = Standing(places.get(want.job), reasons[kind])
        if standings != self._standings:
            self._standings = standings
            self._waitlist.post(standings)


class Feeder:
    def __init__(self, sweep: Job, controller: JobController) -> None:
        self._sweep = sweep
        self._controller = controller
        # Where no GPU sets a limit, the processors do.
        natural_limit = None if sweep.plan.gpus.number else len(os.sched_getaffinity(0))
        self._limit = sweep.plan.trial_table.max_parallel or natural_limit
        trials = sweep.trials()
        self._begun = [trial for trial in trials if trial.task.has_status()]
        self._waiting = deque(trial for trial in trials if not trial.task.has_status())
        self.is_done = False

    def tend(self) -> None:
        """Revive trials that have lost their supervisor, and end the sweep when it is over."""
        self._begun = [trial for trial in self._begun if self._controller.status(trial).is_active]
        if not self._sweep.exists() or self._sweep.firmest_request():
            self._waiting.clear()
        if not (self.peek() or self._begun):
            self.is_done = True
            endings.conclude_sweep(self._sweep)

    @property
    def room(self) -> int:
        """How many trials may start now."""
        if self._limit is None:
            return len(self._waiting)
        return max(min(len(self._waiting), self._limit - len(self._begun)), 0)

    def peek(self) -> Job | None:
        while self._waiting and not self._waiting[0].status().is_active:  # cancelled by itself
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None

    def next_trial(self) -> Job | None:
        """From here on it is a job like any other, which needs a supervisor."""
        if trial := self.peek():
            files.private_folder(trial.task.path)
            trial.task.write_status(Status())
            self._begun.append(self._waiting.popleft())
        return trial
