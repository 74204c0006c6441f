"""The pure parts: who reads which partition, sits where, and waits in which line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuferry.agent.distributed.coordinator.gang_scheduler import in_line_at
from gpuferry.agent.distributed.coordinator.progress import Progress
from gpuferry.agent.distributed.data import shards
from gpuferry.agent.distributed.data.mirror import displaced
from gpuferry.agent.distributed.data.shards import Partition
from gpuferry.core.model.topology import Topology, gpus_of, place_tasks
from gpuferry.core.system.errors import FerryError

NODES = "abcdef"
copies = st.tuples(st.integers(0, 1000), st.sets(st.sampled_from(NODES), min_size=1))
layouts = st.lists(copies, max_size=40)


def holdings_of(layout, nodes=NODES):
    return {
        node: {
            f"p{n}": Partition(size) for n, (size, holders) in enumerate(layout) if node in holders
        }
        for node in nodes
    }


def loads_of(holdings):
    shares = shards.assign(holdings).items()
    return {node: sum(holdings[node][name].size or 1 for name in share) for node, share in shares}


@given(layouts)
def test_each_partition_goes_to_exactly_one_node_that_holds_it(layout):
    assignment = shards.assign(holdings := holdings_of(layout))
    assert all(set(share) <= holdings[node].keys() for node, share in assignment.items())
    given_out = [name for share in assignment.values() for name in share]
    assert sorted(given_out) == sorted(f"p{n}" for n in range(len(layout)))


@given(layouts)
def test_no_partition_would_be_better_off_with_another_holder(layout):
    loads = loads_of(holdings := holdings_of(layout))
    for node, share in shards.assign(holdings).items():
        for name in share:
            lightest = min(loads[other] for other in NODES if name in holdings[other])
            assert loads[node] - lightest <= (holdings[node][name].size or 1)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40))
def test_with_copies_everywhere_shares_differ_by_at_most_one_partition(sizes):
    loads = loads_of(holdings_of([(size, NODES) for size in sizes])).values()
    assert max(loads) - min(loads) <= max(sizes)


@given(layouts, st.sampled_from(NODES))
def test_a_loss_fails_the_job_just_when_it_takes_a_last_copy(layout, lost):
    names = [f"p{n}" for n in range(len(layout))]
    left = holdings_of(layout, NODES.replace(lost, ""))
    if gone := [name for name, (_, held) in zip(names, layout, strict=True) if held == {lost}]:
        with pytest.raises(FerryError, match=rf"copy of {min(gone)}\b"):
            shards.require_all(names, left)
    else:
        shards.require_all(names, left)
        assert sum(map(len, shards.assign(left).values())) == len(names)


@given(st.integers(1, 4), st.sampled_from([1, 2, 4]), st.integers(0, 5), st.booleans())
def test_every_gpu_is_one_workers_and_no_other_roles(nodes, on_each, servers, has_evaluator):
    shape = Topology(workers_per_node=on_each, servers=servers, has_evaluator=has_evaluator)
    seats = place_tasks(shape, NODES[:nodes])
    assert len({seat.name for seat in seats}) == len(seats) and seats[0].node == "a"
    for node in NODES[:nodes]:
        own = [
            (seat.role, gpus_of(seat, shape, range(4), 4)) for seat in seats if seat.node == node
        ]
        assert sorted(gpu for _, gpus in own for gpu in gpus) == [0, 1, 2, 3]
        assert {role for role, gpus in own if gpus} == {"worker"}


@given(st.dictionaries(st.sampled_from(NODES), st.sampled_from([None, "busy"]), min_size=1))
def test_a_job_is_in_line_only_at_hosts_up_to_the_first_that_holds_it_up(obstacles):
    """So the hosts' names rise along any chain of waiting jobs, and none can be a ring."""
    busy = [host for host, obstacle in obstacles.items() if obstacle]
    assert in_line_at(obstacles) == {host for host in obstacles if host <= min(busy, default="z")}


@pytest.mark.parametrize(
    ("own", "chiefs", "gone"),
    [
        ("epoch-7", "epoch-6", "epoch-7"),
        ("epoch-0 epoch-1", "epoch-0", "epoch-0 epoch-1"),
        ("rank-1 notes", "rank-0 model", ""),
        ("6-rank01 7-rank01", "6-rank00", "7-rank01"),
        ("model", "", "model"),
    ],
)
def test_a_worker_keeps_no_checkpoint_that_the_chief_lacks(own, chiefs, gone):
    assert displaced(set(own.split()), set(chiefs.split()), range(1, 2)) == set(gone.split())


def test_folders_of_one_size_are_not_taken_for_copies(tmp_path):
    for node in "ab":
        (tmp_path / node / "part-0").mkdir(parents=True)
        (tmp_path / node / "part-0" / "rows").write_text(node)
    with pytest.raises(FerryError, match="not the same"):
        shards.assign({node: shards.find(f"{tmp_path}/{node}/part-*")[1] for node in "ab"})


def test_a_task_that_has_moved_leaves_its_outputs_on_record():
    before, after = ([{"role": "worker", "index": 1, "id": f"{n}:worker-1"}] for n in "bc")
    assert Progress(tasks=before).with_tasks(after).former == before
    assert Progress(tasks=before).with_tasks(after).with_tasks(before).former == after
