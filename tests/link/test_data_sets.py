"""Data sets of many files, changes to large ones, and the extra sessions that carry them."""

import os
import random
import shutil
import signal
import zlib
from contextlib import nullcontext
from pathlib import Path

import pytest

from gpuferry.core.model import tree
from gpuferry.core.rpc import delta
from gpuferry.core.rpc.protocol import WINDOW_BYTES
from gpuferry.plan import data_sets
from tests.bed.waiting import command_of, eventually

MB = 10**6
CHECK = ("--data", "data", "--", "diff", "-r", "data/")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write_samples(lab, count, size):
    for number in range(count):
        lab.write(f"data/class{number % 3}/{number}.jpg", noise(size, number))


def bytes_to_run(lab, relay, *arguments):
    before = relay.sent + relay.received
    lab.ferry(*arguments)
    return relay.sent + relay.received - before


def test_a_listing_made_in_pieces_is_the_tree_that_would_be_made_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRY_HOME", str(tmp_path / "ferry"))
    monkeypatch.setattr(data_sets, "_MOST_SORTED_AT_ONCE", 3)
    monkeypatch.setattr(data_sets, "_BATCH_ROWS", 2)
    names = ["a/x", "a.txt", "a-b/y", "a0", 'odd"], "\udcff', "é/z/deep", "], ", 'f"], ']
    for name in names:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(os.fsencode(name))
    listed = data_sets.DataSet(tmp_path, "set", (), lambda _: nullcontext(lambda _: None))
    encoded = b"".join(listed.encoded_tree())
    whole = tree.decode(encoded)
    assert {p for p, e in whole.items() if e.kind == tree.FILE} == {f"data/{n}" for n in names}
    assert tree.encode(whole) == encoded
    for size in range(1, 200, 7):
        chunks = (encoded[start : start + size] for start in range(0, len(encoded), size))
        assert list(tree.decode_in_parts(chunks)) == sorted(whole.items())


@pytest.mark.parametrize("seed", range(20))
def test_changes_rebuild_the_file_and_cost_little_more_than_the_edit(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(delta, "_LEAST_BLOCK_BYTES", 64)
    chance = random.Random(seed)
    old = chance.randbytes(chance.randrange(1, 5000))
    start, added = chance.randrange(len(old) + 1), chance.randbytes(chance.choice([0, 1, 300]))
    new = old[:start] + added + old[start + chance.choice([0, len(added), 500]) :]
    (tmp_path / "old").write_bytes(old)
    (tmp_path / "new").write_bytes(new)
    rebuilt, sent = [], []

    class Receiver:
        def send(self, message):
            rebuilt.append(old[slice(*message["copy"])])

        def send_bytes(self, data):
            rebuilt.append(data)
            sent.append(data)

    with open(tmp_path / "new", "rb") as file:
        basis = delta.signature_of(tmp_path / "old")
        delta.send_changes(Receiver(), file.fileno(), 0, len(new), basis, len)
    assert b"".join(rebuilt) == new
    assert sum(map(len, sent)) <= len(added) + 2 * 64


def test_small_files_are_stored_once_and_only_changed_or_purged_ones_travel_again(lab):
    host = lab.host(relay={})
    write_samples(lab, 300, 8000)
    run = ("run", "--on", "gpu6", *CHECK, lab.project / "data")
    assert bytes_to_run(lab, host.relay, *run) > 2.4 * MB
    assert len(list(host.root.glob("store/*/*"))) < 10
    lab.write("data/class1/1.jpg", "relabelled")
    lab.write("data/class9/new.jpg", "new")
    (lab.project / "data/class2/2.jpg").unlink()
    assert bytes_to_run(lab, host.relay, *run) < 0.1 * MB
    assert [copy.stat().st_nlink for copy in host.root.glob("data/*/data/class0/0.jpg")] == [2, 2]
    for copy in host.root.glob("data/*/data/class0/3.jpg"):
        copy.parent.chmod(0o700)
        copy.unlink()
    assert 8000 < bytes_to_run(lab, host.relay, *run) < 0.1 * MB


def test_a_job_whose_data_was_purged_while_it_waited_does_not_run_on_the_rest(lab):
    host = lab.host(gpus=lab.gpus(1))
    first = lab.detach("--on", "gpu6", "--gpus", "1", "--", "sleep", "300")
    lab.until(first, "running")
    write_samples(lab, 3, 10)
    second = lab.detach("--on", "gpu6", "--gpus", "1", *CHECK)
    lab.until(second, "queued")
    eventually(lambda: list(host.root.glob(f"jobs/{second}/0/*/work")))
    [sample] = host.root.glob("data/*/data/class0/0.jpg")
    sample.parent.chmod(0o700)
    sample.unlink()
    os.utime(sample.parents[2], (0, 0))  # as if its launch were long ago
    lab.ferry("cancel", first)
    lab.ferry("wait", second, status=None)
    assert "changed or purged" in lab.json("show", second)["reason"]


def test_a_rerun_elsewhere_takes_its_data_from_the_first_host(lab, gpu6):
    lab.host("gpu7")
    write_samples(lab, 5, 100)
    shutil.copytree(lab.project / "data", lab.folder / "original")
    lab.ferry("run", *CHECK, lab.folder / "original")
    shutil.rmtree(lab.project / "data")
    lab.ferry("rerun", "latest", "--on", "gpu7")


@pytest.mark.heavy
def test_a_killed_upload_of_small_files_goes_on(lab):
    host = lab.host(relay={})
    write_samples(lab, 400, 100_000)
    run = ("run", "--on", "gpu6", *CHECK, lab.project / "data")
    with host.relay.stalling_after(2 * WINDOW_BYTES + 15 * MB) as stall:
        client = lab.start(*run)
        stall()
        eventually(lambda: len(list(host.root.glob("data/*/data/*/*"))) > 120)
        client.kill()
        lab.hang_up()
    assert bytes_to_run(lab, host.relay, *run) < 29 * MB
    assert len(list(host.root.glob("data/*"))) == 1


def with_the_same_checksum(block):
    """A block that ends in its own CRC always has the same one, as a chunk of a PNG file does."""
    return block[:-4] + zlib.crc32(block[:-4]).to_bytes(4, "little")


@pytest.mark.parametrize("path", ["data/big", "big"])
def test_only_the_changes_of_a_large_file_travel_up(lab, path):
    relay = lab.host(relay={}).relay
    lab.write("data/small")
    block = with_the_same_checksum(noise(2**17))
    big = lab.write(path, content := block + noise(6 * MB))
    run = ("run", "--on", "gpu6", "--data", "data", "--", "cmp", path, big)
    lab.ferry(*run)
    big.write_bytes(content := content[: 3 * MB] + b"inserted" + content[3 * MB :])
    assert bytes_to_run(lab, relay, *run) < 0.4 * MB
    big.write_bytes(with_the_same_checksum(block[:9] + b"edit" + block[13:]) + content[2**17 :])
    assert bytes_to_run(lab, relay, *run) > 6 * MB


def test_only_the_changes_of_a_large_output_travel_down(lab):
    relay = lab.host(relay={}).relay
    block = with_the_same_checksum(noise(2**17))
    (source := lab.folder / "model").write_bytes(content := block + noise(6 * MB))
    lab.ferry("run", "--on", "gpu6", "--", "ln", source, "model")
    twin = with_the_same_checksum(block[:9] + b"edit" + block[13:])
    for new, most in (content + b"grown", 0.4 * MB), (twin + content[2**17 :] + b"grown!", 7 * MB):
        source.write_bytes(new)
        assert bytes_to_run(lab, relay, "pull", "latest") < most
        assert (lab.runs / "latest" / "model").read_bytes() == new


def test_closed_outputs_come_while_the_job_runs_and_only_the_final_ones_appear(lab):
    lab.shorten_waits("prefetch=0.1")
    relay = lab.host(relay={}).relay
    gate, wait = lab.gate()
    script = f"""\
import os
for name in ("kept", "pruned", "rewritten"):
    with open(name, "wb") as file:
        file.write(os.urandom(10**6))
log = open("log", "w")
{wait}
os.remove("pruned")
open("rewritten", "w").write("final")
"""
    client = lab.start("run", "--on", "gpu6", lab.write("train.py", script).name)
    staged = lambda: [path.stat().st_size for path in lab.runs.glob(".partial/*/*")]  # noqa: E731
    eventually(lambda: staged() == [MB] * 3)
    before = relay.received
    gate.touch()
    assert client.wait() == 0 and relay.received - before < 0.1 * MB
    assert lab.outputs() == ["kept", "log", "rewritten"] and not staged()
    assert (lab.runs / "latest" / "rewritten").read_text() == "final"


def lanes_of(client):
    pids = Path(f"/proc/{client.pid}/task/{client.pid}/children").read_text().split()
    return [int(pid) for pid in pids if "ProxyCommand" in command_of(pid)]


@pytest.mark.heavy
def test_a_large_transfer_takes_more_sessions_on_one_login_and_outlasts_the_loss_of_one(lab):
    host = lab.host(relay={"round_trip_s": 0.1})
    big = lab.write("big", noise(60 * MB))
    with host.relay.stalling_after(35 * MB) as stall:
        client = lab.start("run", "--on", "gpu6", "--", "cmp", "big", big)
        stall()
        lanes = lanes_of(client)
        assert len(lanes) == 4
        os.kill(lanes[0], signal.SIGKILL)
    assert (client.wait(), host.logins) == (0, 1)
    assert host.relay.sent < 60 * MB + 3 * WINDOW_BYTES


@pytest.mark.heavy
def test_a_host_that_allows_one_session_gets_no_second_login_for_a_transfer(lab):
    host = lab.host(settings="MaxSessions 1")
    big = lab.write("big", noise(30 * MB))
    lab.ferry("run", "--on", "gpu6", "--", "sh", "-c", f"cmp big {big} && cp big copy")
    assert host.logins == 1 and (lab.runs / "latest" / "copy").read_bytes() == big.read_bytes()
