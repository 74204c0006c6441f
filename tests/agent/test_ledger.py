"""What other people put in the ledger is untrusted."""

import fcntl
import json
import os
import tempfile
from pathlib import Path

import pytest

from gpuferry.agent import files
from gpuferry.agent.gpus.ledger import Ledger
from gpuferry.agent.processes import Process, this_boot
from tests.bed import needs


def plant(top, content):
    folder = top / "gpuferry-ledger-planted"
    folder.mkdir(exist_ok=True)
    (folder / "x.lock").touch()
    (folder / "x.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def entry(boot=None, processes=()):
    lease = {"version": 1, "kind": "lease", "gpus": ["GPU-0"], "from": 0, "until": None}
    return {**lease, "boot": boot or this_boot(), "processes": processes}


def test_a_claim_excludes_others_until_it_is_released(tmp_path):
    ledger = Ledger(tmp_path / "new")
    lease = ledger.try_lease("a", ["GPU-0", "GPU-1"], 0)
    assert ledger.try_lease("b", ["GPU-1", "GPU-2"], 0) is None
    assert ledger.try_lease("c", ["GPU-2"], 0)
    lease.release()
    assert ledger.try_lease("d", ["GPU-1"], 0)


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
    assert Ledger(tmp_path).holdings() == []


@pytest.mark.parametrize(
    ("changes", "occupies"),
    [
        ({"version": 2}, True),
        ({"version": 2, "until": 1}, False),
        ({"version": 2, "boot": "old"}, False),
        ({"kind": "reservation", "until": 2**40}, True),
        ({"kind": "reservation", "from": 2**39, "until": 2**40}, False),
        ({"kind": "unheard-of"}, False),
    ],
)
def test_entries_of_later_releases_are_honoured_and_kept(tmp_path, changes, occupies):
    folder = plant(tmp_path, {**entry(), **changes})
    assert (Ledger(tmp_path).try_lease("a", ["GPU-0"], 0) is None) == occupies
    assert (folder / "x.json").exists()


@pytest.mark.parametrize(("boot", "later", "held"), [(None, 0, 1), ("old", 0, 0), (None, 1, 0)])
def test_a_recorded_process_counts_only_if_it_is_the_same_one(tmp_path, boot, later, held):
    me = Process.current()
    plant(tmp_path, entry(boot, [[me.pid, me.start + later]]))
    assert len(Ledger(tmp_path).holdings()) == held


def test_a_reader_cannot_keep_a_dead_lease_alive(tmp_path):
    with open(plant(tmp_path, entry()) / "x.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fcntl.lockf(lock, fcntl.LOCK_SH)
        assert Ledger(tmp_path).holdings() == []


def start_as(uid, action):
    """A child that runs `action` as another Unix user."""
    if (pid := os.fork()) == 0:
        try:
            os.setgid(uid)
            os.setuid(uid)
            os.umask(0o077)
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return pid


def outcome(pid):
    return ["yes", "no", "raised"][os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_other_users_respect_a_lease_and_cannot_remove_it():
    needs.root()
    parent = Path(tempfile.mkdtemp())
    parent.chmod(0o755)
    ledger, held, tried = Ledger(parent / "ledger"), os.pipe(), os.pipe()
    ledger.try_lease("first", ["GPU-9"], 0).release()

    def hold_while_a_colleague_tries():
        lease = ledger.try_lease("mine", ["GPU-0"], 0)
        os.write(held[1], b".")
        return os.read(tried[0], 1) and lease

    def claim(gpu):
        return outcome(start_as(60002, lambda: ledger.try_lease("theirs", [gpu], 0)))

    holder = start_as(60001, hold_while_a_colleague_tries)
    os.read(held[0], 1)
    [record] = parent.rglob("mine-*.json")
    meanwhile = [claim("GPU-0"), claim("GPU-1"), outcome(start_as(60002, record.unlink))]
    os.write(tried[1], b".")
    assert (outcome(holder), meanwhile, claim("GPU-0")) == ("yes", ["no", "yes", "raised"], "yes")
    files.remove(parent)
