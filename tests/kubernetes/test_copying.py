"""The rounds by which a pod without a volume keeps the holder's copy."""

import os
import time

import pytest

from gpuferry.agent.schedulers.kubernetes import copying
from gpuferry.core.model.tree import Entry
from gpuferry.core.system.errors import FerryError


class Wire(list):
    def __init__(self, on_bytes):
        self.send, self._on_bytes = self.append, on_bytes

    def send_bytes(self, data):
        self.append(data)
        self._on_bytes()


class Pair:
    def __init__(self, top):
        self.pod, self.holder = top / "pod", top / "holder"
        self.copies = copying.Copies(self.pod)
        self.pod.mkdir(), self.holder.mkdir()

    def round(self, still_open=(), meanwhile=lambda: None, check=lambda _: None):
        listed = {p.name: Entry.from_stat(p.lstat(), str(p)) for p in self.pod.iterdir()}
        changed, copies = self.copies.outdated(listed), self.copies.entries
        self.wire, written = Wire(meanwhile), [str(self.pod / name) for name in still_open]
        sent = copying.send(self.wire, self.pod, changed, copies, being_written=written)
        copying.conclude(self.wire)
        copying.receive(self.wire, self.holder, check)
        self.copies.add_sent(sent)
        return sent.is_whole

    def kept(self):
        return {path.name: path.read_text() for path in self.holder.iterdir() if path.is_file()}


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def test_an_open_file_waits_unless_it_is_a_log_of_which_only_the_rest_travels(pair):
    (pair.pod / "epoch-2.pt").write_text("ha")
    (pair.pod / "log.csv").write_text("1\n")
    assert not pair.round(still_open=["epoch-2.pt", "log.csv"])
    assert pair.kept() == {"log.csv": "1\n"}
    (pair.pod / "log.csv").write_text("1\n2\n")
    assert pair.round(still_open=["log.csv"]) and b"2\n" in pair.wire
    assert pair.kept() == {"epoch-2.pt": "ha", "log.csv": "1\n2\n"}


def test_a_longer_file_with_another_beginning_is_sent_whole(pair):
    for content in ("old", "newer", "n"):
        (pair.pod / "model.h5").write_text(content)
        assert pair.round() and pair.kept() == {"model.h5": content}


def test_a_file_survives_a_rename_over_it_but_not_a_write_into_it(pair, tmp_path):
    last, draft = pair.pod / "last.ckpt", tmp_path / "draft"
    last.write_text("first"), draft.write_text("second")
    assert pair.round(meanwhile=lambda: os.replace(draft, last))
    assert not pair.round(meanwhile=lambda: last.write_text("thi"))
    assert pair.kept() == {"last.ckpt": "first"}


def test_a_settled_file_is_sent_again_only_if_it_was_rewritten_or_the_holder_lost_it(pair):
    def save(content):
        (pair.pod / "model").write_text(content)
        os.utime(pair.pod / "model", (1e9, 1e9))
        time.sleep(0.05)  # a file changed within the clock's tick is always looked at again

    for content in ("early", "final"):
        save(content)
        assert pair.round() and pair.kept() == {"model": content}
    assert pair.round() and pair.wire == [{"removed": ()}]
    (pair.holder / "model").unlink()
    pair.copies.reconcile({})
    assert not pair.round(meanwhile=lambda: save("mixed")) and pair.kept() == {}
    assert pair.round() and pair.kept() == {"model": "mixed"}


def test_a_round_that_is_refused_changes_nothing(pair):
    def refuse(paths):
        raise FerryError(f"not {paths}")

    (pair.pod / "late").write_text("from a pod that was given up")
    with pytest.raises(FerryError, match="late"):
        pair.round(check=refuse)
    assert pair.kept() == {} and not list((pair.holder / "partial").iterdir())
