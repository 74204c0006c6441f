"""Applying the rule to this user's own jobs."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import Callable, Sequence

from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.queue import occupancy, rule
from gpuferry.agent.queue.ledger import Lease, Ledger
from gpuferry.agent.queue.rule import GpuState, Grant, Schedule
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request, UserQueue
from gpuferry.agent.queue.waitlist import PARKED, PREPARING, Waitlist
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.gpu import Gpu, Report
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json

_FRESH_S = 0.1


class Look:
    """At the ledger and then at the driver, which so shows what a lease has left behind."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.board = Ledger().board()
        self.reading = Reading()

    def renewed(self) -> Look:
        """Itself, while it is fresh."""
        if time.monotonic() - self._began < _FRESH_S:
            return self
        self.reading.abandon()
        return Look()


def await_report(reading: Reading, pause: Callable[[], None]) -> Report:
    try:
        while (report := reading.poll(wait_s=0.1)) is None:
            pause()
        return report
    finally:
        reading.abandon()


def require_enough(want: Request, report: Report) -> None:
    if len(want.candidates) < want.number:
        problem = report.fault or f"only {len(want.candidates)} of them can be used"
        raise FerryError(f"the GPUs of {host_name()} have failed: {problem}")


def as_waiter(wants: Sequence[Request], since: float, kept_since: float | None = None) -> UserQueue:
    return UserQueue("", os.geteuid(), since, wants, kept_since)


def own_part(board: LedgerSnapshot, cards: Sequence[GpuState], waiter: UserQueue) -> Schedule:
    """Of the schedule, with `waiter` among the others."""
    ours = {(waiter.uid, want.job) for want in waiter.wants}
    grants, favoured = rule.schedule(board.joined_by(waiter), cards, time.time())
    return Schedule(
        [grant for grant in grants if (grant.uid, grant.want.job) in ours], favoured & ours
    )


def in_turn(
    ready: Sequence[Request],
    preparing: Sequence[Request],
    board: LedgerSnapshot,
    cards: Sequence[GpuState],
) -> list[Request]:
    """A ready job overtakes an earlier one that is being prepared only if both have room.

    Other users are not shown the latter, so no GPU idles on them through a build.
    """
    first = min((want.ticket for want in preparing), default=float("inf"))
    if all(want.ticket < first for want in ready):
        return list(ready)
    alone = own_part(board._replace(waiters=[]), cards, as_waiter([*ready, *preparing], 0))
    room = Counter(grant.want.job for grant in alone.grants)
    return [
        want if want.ticket < first else want._replace(copies=room[want.job])
        for want in ready
        if want.ticket < first or room[want.job]
    ]


def being_prepared(root: Root, waitlist: Waitlist) -> list[Request]:
    wants = []
    for want in waitlist.wants(PREPARING):
        try:
            claim = Job.open(root, want.job).task.supervisor
        except FerryError:
            waitlist.remove(want.job)
            continue
        if want.number and (claim.is_held() or time.time() - want.ticket < 2):
            wants.append(want)
    return wants


def lease(ledger: Ledger, grant: Grant, cards: Sequence[GpuState]) -> Lease | None:
    return ledger.try_lease(grant.want, [card for card in cards if card.uuid in grant.gpus])


def take_at_once(
    root: Root, waitlist: Waitlist, want: Request, board: LedgerSnapshot, gpus: Sequence[Gpu]
) -> Lease | None:
    """With nobody waiting, a supervisor needs no dispatcher."""
    if board.waiters or waitlist.has_parked_jobs():
        return None
    cards = occupancy.cards(gpus, board)
    earlier = [other for other in being_prepared(root, waitlist) if other.ticket < want.ticket]
    grants = own_part(board, cards, as_waiter([*earlier, want], want.ticket)).grants
    grant = next((grant for grant in grants if grant.want.job == want.job), None)
    return lease(Ledger(), grant, cards) if grant else None


def outlook(waitlist: Waitlist, want: Request, board: LedgerSnapshot, gpus: Sequence[Gpu]) -> Json:
    """What a job would meet if it came now."""
    cards, now = occupancy.cards(gpus, board), time.time()
    is_shown = any(waiter.uid == os.geteuid() for waiter in board.waiters)
    unshown = [*waitlist.wants(PREPARING), *([] if is_shown else waitlist.wants(PARKED))]
    recent = [other for other in unshown if other.number and now - other.ticket < 3600]
    waiter = as_waiter([*recent, want], now)
    ahead = 0
    for uid, other in rule.order(board.joined_by(waiter), cards):
        if (uid, other.job) == (os.geteuid(), want.job):
            break
        ahead += bool(set(other.candidates) & set(want.candidates))
    usable = rule.usable_for(want, waiter.uid, board, cards, now)
    return {
        "starts_now": any(g.want.job == want.job for g in own_part(board, cards, waiter).grants),
        "ahead": ahead,
        "is_stalled": len(usable) < want.number,  # no lease's end would let it start
        "gpus": len(usable),
    }
