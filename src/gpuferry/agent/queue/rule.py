"""The scheduling rule: a pure function of the board, the GPUs and the time.

Every user's dispatcher works out the same schedule, and acts on its own part of it.

1. The user who holds the fewest GPUs goes first; among equals, the one who has gone longest
   without getting or giving back a GPU.
2. A user's jobs go in order: none takes a GPU that an earlier one of theirs is waiting for.
3. A job gets all its GPUs or none. While it waits for leases to end, what comes free is kept for
   it, and once that has cost another user a start, it stays first until it is served. Nothing is
   kept for a job that waits for work outside ferry, or for a reservation.
4. A GPU that another user has reserved, now or within the job's time limit, is not the job's.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Iterator, NamedTuple, Sequence

from gpuferry.agent.queue.snapshot import Holding, LedgerSnapshot, Request, Reservation


class GpuState(NamedTuple):
    """A working GPU, as the driver shows it."""

    uuid: str
    capacity_mib: int
    used_mib: int = 0
    is_taken_outside: bool = False  # by work that no lease accounts for
    draws_desktop: bool = False


class Grant(NamedTuple):
    uid: int
    want: Request
    gpus: Sequence[str]


class Schedule(NamedTuple):
    grants: list[Grant]  # the jobs that may start now
    favoured: set[tuple[int, str]]  # users and jobs for whose sake another user's has to wait


class _Turns:
    """Whose turn it is."""

    def __init__(self, board: LedgerSnapshot, cards: Sequence[GpuState]) -> None:
        self._capacities = {card.uuid: card.capacity_mib for card in cards}
        self._held: Counter[int] = Counter()  # in thousandths of a GPU, so that ties are exact
        self._since: dict[int, float] = {}
        self._kept_since: dict[int, float] = {}
        self._lines: dict[int, list[Request]] = {}
        for holding in board.holdings:
            self._count(holding.uid, holding.gpus or (), holding.share_mib)
        started = {(holding.uid, holding.job) for holding in board.holdings}
        for waiter in board.waiters:
            self._since[waiter.uid] = max(waiter.since, self._since.get(waiter.uid, waiter.since))
            if waiter.kept_since:
                earlier = self._kept_since.get(waiter.uid, math.inf)
                self._kept_since[waiter.uid] = min(waiter.kept_since, earlier)
            wants = (want for want in waiter.wants if (waiter.uid, want.job) not in started)
            self._lines.setdefault(waiter.uid, []).extend(want for want in wants if want.copies > 0)
        for line in self._lines.values():
            line.sort(key=lambda want: (want.ticket, want.job), reverse=True)

    def __iter__(self) -> Iterator[tuple[int, Request]]:
        """Each must be answered with `serve` or `skip`."""
        while waiting := [uid for uid, line in self._lines.items() if line]:
            uid = min(waiting, key=self._rank)
            yield uid, self._lines[uid][-1]

    def serve(self, uid: int, gpus: Sequence[str]) -> None:
        want = self._lines[uid].pop()
        if want.copies > 1:
            self._lines[uid].append(want._replace(copies=want.copies - 1))
        self._count(uid, gpus, want.share_mib)
        self._kept_since.pop(uid, None)
        self._since[uid] = max(self._since.values()) + 1

    def skip(self, uid: int) -> None:
        self._lines[uid].pop()

    def _rank(self, uid: int) -> tuple[float, ...]:
        return self._kept_since.get(uid, math.inf), self._held[uid], self._since[uid], uid

    def _count(self, uid: int, gpus: Sequence[str], share_mib: int | None) -> None:
        for uuid in gpus:
            capacity = self._capacities.get(uuid)
            self._held[uid] += 1000 * share_mib // capacity if share_mib and capacity else 1000


def schedule(board: LedgerSnapshot, cards: Sequence[GpuState], now: float) -> Schedule:
    turns, result = _Turns(board, cards), Schedule([], set())
    tenants = {card.uuid: [h for h in board.holdings if h.covers(card.uuid)] for card in cards}
    kept_for: dict[str, tuple[int, str]] = {}  # by GPU, from everyone
    kept_from: dict[int, set[str]] = {}  # by user, for their own earlier jobs
    for uid, want in turns:
        own = kept_from.setdefault(uid, set())
        usable = [card for card in usable_for(want, uid, board, cards, now) if card.uuid not in own]
        roomy = [card for card in usable if has_room(card, tenants[card.uuid], want.share_mib)]
        free = [card for card in roomy if card.uuid not in kept_for]
        if len(free) >= want.number:
            free.sort(key=lambda card: _preference(card, board, tenants[card.uuid], uid, now))
            gpus = [card.uuid for card in free[: want.number]]
            result.grants.append(Grant(uid, want._replace(copies=1), gpus))
            for uuid in gpus:
                tenants[uuid].append(Holding("", uid, gpus, want.job, want.share_mib))
            turns.serve(uid, gpus)
            continue
        if len(roomy) >= want.number:
            keepers = (kept_for[card.uuid] for card in roomy if card.uuid in kept_for)
            result.favoured.update(keeper for keeper in keepers if keeper[0] != uid)
        own.update(card.uuid for card in usable)
        for card in usable if len(usable) >= want.number else ():
            kept_for.setdefault(card.uuid, (uid, want.job))
        turns.skip(uid)
    return result


def usable_for(
    want: Request, uid: int, board: LedgerSnapshot, cards: Sequence[GpuState], now: float
) -> list[GpuState]:
    """The GPUs that it could have, once their leases had ended."""
    return [
        card
        for card in cards
        if card.uuid in want.candidates
        and not card.is_taken_outside
        and not reservation_in_the_way(board, card.uuid, uid, want.limit_s, now)
    ]


def order(board: LedgerSnapshot, cards: Sequence[GpuState]) -> Iterator[tuple[int, Request]]:
    """The waiting jobs as they would be served if no running one ended."""
    turns = _Turns(board, cards)
    for uid, want in turns:
        yield uid, want
        turns.serve(uid, want.candidates[: want.number])


def has_room(card: GpuState, holdings: Sequence[Holding], share_mib: int | None) -> bool:
    shares = [holding.share_mib for holding in holdings if holding.covers(card.uuid)]
    if not shares:
        return True
    if share_mib is None or None in shares:
        return False
    return max(sum(filter(None, shares)), card.used_mib) + share_mib <= card.capacity_mib


def reservation_in_the_way(
    board: LedgerSnapshot, uuid: str, uid: int, limit_s: float | None, now: float
) -> Reservation | None:
    """Ferry makes none that overlap. One written by hand cannot keep a holder off their own."""
    on_it = [r for r in board.reservations if r.overlaps([uuid], now, now + (limit_s or 0))]
    own = [reservation for reservation in on_it if reservation.uid == uid]
    return next(
        (r for r in on_it if not any(r.overlaps([uuid], o.start, o.end) for o in own)), None
    )


def _preference(
    card: GpuState, board: LedgerSnapshot, tenants: Sequence[Holding], uid: int, now: float
) -> tuple[float, ...]:
    """The least is taken: the user's own reserved GPU; the fullest; one that nobody has booked."""
    booked = [r for r in board.reservations if card.uuid in r.gpus and r.end > now]
    return (
        not any(r.uid == uid and r.start <= now for r in booked),
        -sum(tenant.share_mib or 0 for tenant in tenants),
        -min((r.start for r in booked if r.uid != uid), default=float("inf")),
        card.draws_desktop,
    )
