"""Applying the rule to this user's own jobs."""

from __future__ import annotations

import os
import time
from typing import Callable, Sequence

from gpuferry.agent.errors import FerryError
from gpuferry.agent.gpus.model import Gpu, Report
from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.jobs import Job
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.sharing import rule, usage
from gpuferry.agent.sharing.board import Board, Waiter, Want
from gpuferry.agent.sharing.ledger import Lease, Ledger
from gpuferry.agent.sharing.rule import Card, Grant
from gpuferry.agent.sharing.waitlist import PARKED, PREPARING, Waitlist


def read_driver(pause: Callable[[], None]) -> Report:
    reading = Reading()
    try:
        while (report := reading.poll(wait_s=0.1)) is None:
            pause()
        return report
    finally:
        reading.abandon()


def with_own(board: Board, wants: Sequence[Want], since: float) -> Board:
    return board._replace(waiters=[*board.waiters, Waiter("", os.geteuid(), since, wants)])


def own_grants(board: Board, cards: Sequence[Card], wants: Sequence[Want]) -> list[Grant]:
    ours = {want.job for want in wants}
    grants = rule.schedule(board, cards, time.time())
    return [grant for grant in grants if grant.uid == os.geteuid() and grant.want.job in ours]


def in_turn(
    ready: Sequence[Want], preparing: Sequence[Want], board: Board, cards: Sequence[Card]
) -> list[Want]:
    """A ready job overtakes an earlier one that is being prepared only if both have room.

    Other users are not shown the latter, so no GPU idles on them through a build.
    """
    first = min((want.ticket for want in preparing), default=float("inf"))
    if all(want.ticket < first for want in ready):
        return list(ready)
    alone = with_own(board._replace(waiters=[]), [*ready, *preparing], 0)
    having_room = {grant.want.job for grant in own_grants(alone, cards, ready)}
    return [want for want in ready if want.ticket < first or want.job in having_room]


def being_prepared(root: Root, waitlist: Waitlist) -> list[Want]:
    wants = []
    for want in waitlist.wants(PREPARING):
        try:
            claim = Job(root, want.job).task.supervisor
        except FerryError:
            waitlist.remove(want.job)
            continue
        if want.number and (claim.is_held() or time.time() - want.ticket < 2):
            wants.append(want)
    return wants


def lease(ledger: Ledger, grant: Grant, cards: Sequence[Card]) -> Lease | None:
    return ledger.try_lease(grant.want, [card for card in cards if card.uuid in grant.gpus])


def take_at_once(
    root: Root, waitlist: Waitlist, want: Want, board: Board, gpus: Sequence[Gpu]
) -> Lease | None:
    """With nobody waiting, a supervisor needs no dispatcher."""
    if board.waiters or waitlist.has_parked_jobs():
        return None
    cards = usage.cards(gpus, board)
    earlier = [other for other in being_prepared(root, waitlist) if other.ticket < want.ticket]
    grants = own_grants(with_own(board, [*earlier, want], want.ticket), cards, [want])
    return lease(Ledger(), grants[0], cards) if grants else None


def outlook(waitlist: Waitlist, want: Want, board: Board, gpus: Sequence[Gpu]) -> Json:
    """What a job would meet if it came now."""
    cards, now = usage.cards(gpus, board), time.time()
    is_shown = any(waiter.uid == os.geteuid() for waiter in board.waiters)
    unshown = [*waitlist.wants(PREPARING), *([] if is_shown else waitlist.wants(PARKED))]
    recent = [other for other in unshown if other.number and now - other.ticket < 3600]
    board = with_own(board, [*recent, want], now)
    ahead = 0
    for uid, other in rule.order(board, cards):
        if (uid, other.job) == (os.geteuid(), want.job):
            break
        ahead += bool(set(other.candidates) & set(want.candidates))
    usable = [
        card
        for card in cards
        if card.uuid in want.candidates
        and not card.is_taken_outside
        and not rule.reservation_in_the_way(board, card.uuid, os.geteuid(), want.limit_s, now)
    ]
    return {
        "starts_now": bool(own_grants(board, cards, [want])),
        "ahead": ahead,
        "is_stalled": len(usable) < want.number,  # no lease's end would let it start
        "gpus": len(usable),
    }
