"""What other people put in the ledger is untrusted."""

import fcntl
import json
import os

import pytest

from gpuferry.agent.queue.ledger import Ledger
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import Request
from gpuferry.core.system.processes import Process, this_boot


def lease(ledger, *gpus, share_mib=None):
    request = Request("job", 0, gpus, len(gpus), share_mib)
    return ledger.try_lease(request, [GpuState(uuid, 1000) for uuid in gpus])


def plant(top, content):
    folder = top / "gpuferry-ledger-planted"
    folder.mkdir(exist_ok=True)
    (folder / "x.lock").touch()
    (folder / "x.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def entry(boot=None, processes=()):
    common = {"version": 1, "kind": "lease", "gpus": ["GPU-0"], "from": 0, "until": None}
    return {**common, "boot": boot or this_boot(), "processes": processes}


def test_a_claim_excludes_others_until_it_is_released(tmp_path):
    ledger = Ledger(tmp_path / "new")
    first = lease(ledger, "GPU-0", "GPU-1")
    assert lease(ledger, "GPU-1", "GPU-2") is None
    assert lease(ledger, "GPU-2")
    first.release()
    assert lease(ledger, "GPU-1")


@pytest.mark.parametrize(
    "content",
    ["", "[]", "{", "[" * 50_000, " " * 10**6, '{"version": 1}', '{"version": 1, "boot": null}'],
    ids=lambda text: text[:12],
)
def test_garbage_is_passed_over(tmp_path, content):
    folder = plant(tmp_path, content)
    os.mkfifo(folder / "pipe.lock")
    (folder / "link.lock").symlink_to("/dev/zero")
    (tmp_path / "gpuferry-ledger-file").touch()
    assert Ledger(tmp_path).snapshot().leases == []


@pytest.mark.parametrize(
    ("changes", "occupies"),
    [
        ({"version": 2}, True),
        ({"version": 2, "until": 1}, False),
        ({"version": 2, "boot": "old"}, False),
        ({"kind": "unheard-of"}, False),
    ],
)
def test_entries_of_later_releases_are_honoured_and_kept(tmp_path, changes, occupies):
    folder = plant(tmp_path, {**entry(), **changes})
    assert (lease(Ledger(tmp_path), "GPU-0") is None) == occupies
    assert (folder / "x.json").exists()


@pytest.mark.parametrize(("boot", "later", "held"), [(None, 0, 1), ("old", 0, 0), (None, 1, 0)])
def test_a_recorded_process_counts_only_if_it_is_the_same_one(tmp_path, boot, later, held):
    me = Process.current()
    plant(tmp_path, entry(boot, [[me.pid, me.start + later]]))
    assert len(Ledger(tmp_path).snapshot().leases) == held


def test_a_reader_cannot_keep_a_dead_lease_alive(tmp_path):
    with open(plant(tmp_path, entry()) / "x.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fcntl.lockf(lock, fcntl.LOCK_SH)
        assert Ledger(tmp_path).snapshot().leases == []


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "reservation", "until": "soon"},
        {"kind": "reservation", "until": float("inf")},
        {"kind": "reservation", "until": 2**40, "from": float("nan")},
        {"kind": "reservation", "until": 2**40, "gpus": "GPU-0"},
        {"kind": "queue", "since": 0, "among": [], "wants": [["j", 0, [5], 1, None, None, 1]]},
        {"processes": [[10**30, 0]]},
    ],
)
def test_nonsense_in_a_well_formed_entry_is_passed_over(tmp_path, changes):
    plant(tmp_path, {**entry(), **changes})
    assert not any(Ledger(tmp_path).snapshot())


def test_shares_add_up_to_no_more_than_the_gpu(tmp_path):
    ledger = Ledger(tmp_path)
    leases = [lease(ledger, "GPU-0", share_mib=share) for share in (600, None, 500, 400)]
    assert list(map(bool, leases)) == [True, False, False, True]
