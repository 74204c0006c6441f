"""The scheduling rule, on boards of every kind."""

import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gpuferry.agent.queue import rule
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import Holding, LedgerSnapshot, Request, Reservation, UserQueue

GPUS, NOW, CAPACITY = ["a", "b", "c", "d"], 100, 24
IDLE = [GpuState(uuid, CAPACITY) for uuid in GPUS]

users = st.integers(1, 3)
some_gpus = st.lists(st.sampled_from(GPUS), min_size=1, unique=True)
shares = st.sampled_from([None, None, 8, 12])
cards = st.tuples(*(st.sampled_from([c, c, c._replace(is_taken_outside=True)]) for c in IDLE))


@st.composite
def boards(draw):
    held = draw(st.lists(st.sampled_from(GPUS), unique=True))
    holdings = [Holding(uuid, draw(users), [uuid], uuid, draw(shares)) for uuid in held]
    reservations = [
        Reservation(uuid, draw(users), [uuid], start := draw(st.integers(50, 150)), start + 60)
        for uuid in draw(st.lists(st.sampled_from(GPUS), unique=True, max_size=2))
    ]
    waiters = []
    for uid in draw(st.lists(users, unique=True)):
        wants = []
        for ticket in range(draw(st.integers(1, 4))):
            among = draw(some_gpus)
            number, limit_s = (
                draw(st.integers(1, len(among))),
                draw(st.sampled_from([None, 10, 40])),
            )
            copies = draw(st.sampled_from([1, 1, 5]))
            wants.append(
                Request(f"{uid}-{ticket}", ticket, among, number, draw(shares), limit_s, copies)
            )
        waiters.append(UserQueue(str(uid), uid, draw(st.integers(0, 9)), wants))
    return LedgerSnapshot(holdings, reservations, waiters)


def waiting(*lines, holdings=(), reservations=()):
    """Each line is a user's jobs, as how many GPUs each wants. The first has waited longest."""
    waiters = [
        UserQueue(
            "", uid, uid, [Request(f"{uid}-{n}", n, GPUS, size) for n, size in enumerate(line)]
        )
        for uid, line in enumerate(lines)
    ]
    return LedgerSnapshot(
        [Holding(g, uid, [g], g) for g, uid in dict(holdings).items()], reservations, waiters
    )


def granted(board, cards=IDLE):
    return [grant.want.job for grant in rule.schedule(board, cards, NOW).grants]


@given(boards(), cards)
def test_a_job_gets_all_its_gpus_and_none_is_overbooked(board, cards):
    grants = rule.schedule(board, cards, NOW).grants
    taken = [(h.gpus, h.share_mib) for h in board.holdings]
    taken += [(grant.gpus, grant.want.share_mib) for grant in grants]
    for card in cards:
        assert sum(share or CAPACITY for gpus, share in taken if card.uuid in gpus) <= CAPACITY
    for uid, want, gpus in grants:
        assert len(set(gpus)) == want.number and set(gpus) <= set(want.candidates)
        assert not any(card.is_taken_outside for card in cards if card.uuid in gpus)
        for booked in board.reservations:
            if booked.uid != uid and booked.gpus[0] in gpus:
                assert booked.start > NOW and booked.start >= NOW + (want.limit_s or 0)


@given(boards(), cards, st.randoms())
def test_every_dispatcher_comes_to_the_same_schedule(board, cards, chance):
    shuffled = LedgerSnapshot(*(chance.sample(part, len(part)) for part in board))
    assert rule.schedule(shuffled, cards, NOW) == rule.schedule(board, cards, NOW)


@given(boards(), cards)
def test_no_job_takes_a_gpu_that_an_earlier_one_of_its_user_could_use(board, cards):
    grants = rule.schedule(board, cards, NOW).grants
    served = Counter(grant.want.job for grant in grants)
    for waiter in board.waiters:
        for want in (want for want in waiter.wants if served[want.job] < want.copies):
            later = [g for g in grants if g.uid == waiter.uid and g.want.ticket > want.ticket]
            for uuid in {uuid for grant in later for uuid in grant.gpus} & set(want.candidates):
                assert rule.reservation_in_the_way(board, uuid, waiter.uid, want.limit_s, NOW)


@given(boards())
def test_an_idle_host_never_stays_idle(board):
    board = board._replace(holdings=[], reservations=[])
    assert bool(granted(board)) == bool(board.waiters)


@given(st.lists(users, min_size=3, max_size=3))
def test_the_one_free_gpu_goes_to_whoever_holds_the_fewest(holders):
    board = waiting([], [1], [1], [1], holdings=zip(GPUS, holders, strict=False))
    assert granted(board) == [f"{min((1, 2, 3), key=holders.count)}-0"]


@given(st.data(), st.integers(0, 2), st.integers(1, 3))
def test_endless_sweeps_do_not_starve_a_large_job(data, held_for_good, sweeps):
    """As the dispatchers would play it. Its owner, user 9, may hold GPUs of their own."""
    large = Request("large", 5, GPUS, data.draw(st.integers(2, 4 - held_for_good)))
    running = [(math.inf, Holding("", 9, [uuid])) for uuid in GPUS[:held_for_good]]
    since, kept_since, idle = dict.fromkeys(range(sweeps), 0), None, 0
    for now in range(1, 60):
        since.update({holding.uid: now for end, holding in running if end == now})
        running = [(end, holding) for end, holding in running if end > now]
        waiters = [
            UserQueue("", u, s, [Request("t", 0, GPUS, 1, copies=999)]) for u, s in since.items()
        ]
        waiters += [UserQueue("", 9, 5, [large], kept_since)] * (now >= 5)
        grants, favoured = rule.schedule(
            LedgerSnapshot([h for _, h in running], [], waiters), IDLE, now
        )
        kept_since = kept_since or (now if favoured else None)
        for uid, _, gpus in grants:
            if uid == 9:
                return
            since[uid] = now
            running.append((now + data.draw(st.integers(1, 9)), Holding("", uid, gpus)))
        idle += len(running) < len(GPUS)
        assert idle <= 9  # once a GPU is kept for it, it waits only for the jobs that run
    # It is passed over only for users who each hold no more than its owner.
    assert held_for_good and sweeps * held_for_good >= len(GPUS) - held_for_good


def test_free_gpus_are_dealt_out_in_turn():
    assert granted(waiting([1, 1, 1, 1], [1, 1])) == ["0-0", "1-0", "0-1", "1-1"]


def test_nothing_is_kept_for_a_job_that_waits_for_work_outside_ferry():
    assert granted(waiting([4], [1], holdings={"a": 5})) == []
    outside = [IDLE[0]._replace(is_taken_outside=True), *IDLE[1:]]
    assert granted(waiting([4, 1], [1]), outside) == ["1-0"]


def test_the_holder_takes_the_reserved_gpu_first_and_others_take_it_last():
    def gpus(uid, start):
        board = waiting([1], reservations=[Reservation("", uid, ["c", "a"][uid:][:1], start, 999)])
        return rule.schedule(board, IDLE, NOW).grants[0].gpus

    assert (gpus(0, 0), gpus(1, 500)) == (["c"], ["b"])


def test_sharing_jobs_are_packed():
    board = LedgerSnapshot(waiters=[UserQueue("", 1, 0, [Request("t", 0, GPUS, 1, 8, copies=4)])])
    assert [grant.gpus for grant in rule.schedule(board, IDLE, NOW).grants] == [["a"]] * 3 + [["b"]]
