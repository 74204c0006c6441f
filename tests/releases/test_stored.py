"""What earlier releases stored still opens. `record.py` makes the snapshots; none is edited."""

import fcntl
import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuferry.agent.queue.ledger import F_OFD_SETLK, FLOCK, Ledger
from gpuferry.agent.queue.snapshot import Request, Reservation, UserQueue
from gpuferry.checks import results
from gpuferry.core.model.state import PAGE_OF_JOBS
from gpuferry.core.system.processes import Process
from tests.releases import record, snapshots


def of_each_release(scene):
    found = snapshots.releases(scene)
    assert found
    return pytest.mark.parametrize("snapshot", found, ids=lambda path: path.parent.name)


def test_a_job_is_listed_read_pulled_resumed_and_cleaned(lab):
    lab.host(gpus=lab.gpus(1))
    for name, text in json.loads(Path(__file__).with_name("first.json").read_text()).items():
        lab.write(f"../{name}", text.replace("LAB", str(lab.folder)).encode())

    [job] = lab.json("ls")
    assert (job["name"], job["state"], job["hosts"]) == ("baseline", "succeeded", ["gpu6"])
    assert "gpu6:" in lab.ferry("show", "baseline").stdout
    [from_its_host] = lab.json("ls", "--on", "gpu6")
    assert {**from_its_host, "interpreter": None} == job  # which that release did not note here
    assert lab.ferry("logs", "baseline").stdout == "x --lr 1\n"
    assert "count" in lab.json("pull", "baseline")["files"]
    assert lab.ferry("resume", "baseline").stdout == "xx --lr 1\n"
    lab.ferry("pull", "latest")
    assert len(lab.json("clean", "--on", "gpu6")["removed"]) == 2


@of_each_release("sweep")
def test_a_sweep_is_ranked_pulled_resumed_and_cleaned(lab, snapshot):
    lab.host(gpus=lab.gpus(1))
    snapshots.restore(lab, snapshot)

    sweep = lab.json("show", "old", "--on", "gpu6")
    assert (sweep["state"], sweep["trials"]) == ("failed", {"succeeded": 2, "failed": 1})
    assert [trial["parameters"]["x"] for trial in sweep["results"]] == ["1", "2", "3"]
    assert lab.ferry("logs", "old.3").stdout == "x 0 3\n"
    lab.ferry("pull", "old")
    assert (lab.runs / "latest/1/metrics.json").read_text() == '{"loss": 2}'
    lab.ferry("resume", "old")
    assert lab.ferry("logs", "latest.1").stdout == "xx 0 3\n"
    assert len(lab.json("clean", "--on", "gpu6", "--force")["removed"]) == 2


@of_each_release("distributed")
def test_a_distributed_job_is_read_pulled_resumed_and_cleaned(lab, snapshot):
    record.two_hosts(lab)
    snapshots.restore(lab, snapshot)

    job = lab.json("show", "old", "--on", "a,b")
    assert [(t["host"], t["state"]) for t in job["tasks"]] == [(h, "succeeded") for h in "ab"]
    assert lab.ferry("logs", "--role", "worker:1", "old").stdout == "x 1 1\n"
    assert {"count", "worker-1/count"} <= set(lab.json("pull", "old")["files"])
    assert "[worker 0] xx 0 1\n" in lab.ferry("resume", "old").stdout
    lab.ferry("clean", "--on", "a,b", "--force")
    assert not list(lab.folder.glob(f"*/home/.gpuferry/jobs/{job['id']}*"))


@pytest.mark.heavy
@of_each_release("slurm")
def test_a_slurm_job_is_read_pulled_resumed_and_cleaned(lab, snapshot):
    lab.cluster()
    snapshots.restore(lab, snapshot)

    job = lab.json("show", "old", "--on", "slurm:login")
    assert (job["state"], job["slurm_job"], job["hosts"]) == ("succeeded", "1", ["n1"])
    assert lab.ferry("logs", "old").stdout == "x 0 1\n"
    assert "count" in lab.json("pull", "old")["files"]
    assert lab.ferry("resume", "old").stdout == "xx 0 1\n"
    assert job["id"] in lab.json("clean")["removed"]


@of_each_release("sharing")
def test_after_a_restart_a_waiting_job_runs_and_a_running_one_is_lost(lab, snapshot):
    lab.host(gpus=lab.gpus(1))
    snapshots.restore(lab, snapshot)
    for reservation in lab.folder.glob("gpu6/ledger/*/????????.*"):  # its day is not today's
        reservation.unlink()

    assert lab.ferry("attach", "waiting").stdout == "x 0 1\n"
    assert lab.json("show", "running")["state"] == "lost"


def stored_entries(lab):
    records = (json.loads(path.read_text()) for path in lab.folder.glob("gpu6/ledger/*/*.json"))
    return {each["kind"]: each for each in records}


@of_each_release("sharing")
def test_a_lease_a_place_in_line_and_a_reservation_are_read(lab, snapshot, monkeypatch):
    snapshots.restore(lab, snapshot)
    stored = stored_entries(lab)
    now = stored["queue"]["from"]
    monkeypatch.setattr(time, "time", lambda: now)
    with ExitStack() as holders:
        for path in lab.folder.glob("gpu6/ledger/*/*-*.lock"):
            lock = holders.enter_context(open(path, "w"))
            fcntl.fcntl(lock, F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            os.utime(path, (now, now))
        [lease], [reservation], [queue] = Ledger(lab.folder / "gpu6/ledger").snapshot()

    gpus = [lab.gpus(1)[0].uuid]
    assert (lease.gpus, lease.job, lease.share_mib) == (gpus, stored["lease"]["job"], 8192)
    assert (reservation.gpus, reservation.note) == (gpus, "a deadline")
    assert reservation.end - reservation.start == pytest.approx(7200)
    assert [request[2:] for request in queue.requests] == [(gpus, 1, None, 3600, 1, ())]


@of_each_release("sharing")
def test_entries_still_have_all_that_an_earlier_release_reads(lab, snapshot):
    snapshots.restore(lab, snapshot)
    earlier, ledger = stored_entries(lab), Ledger(lab.folder / "gpu6/ledger")
    for path in ledger.top.glob("*/*"):
        path.unlink()
    request, now = Request("job", 1.5, ["GPU-0"], 1, None, 60.0), time.time()
    lease, place = ledger.publish(request._replace(share_mib=8192), ["GPU-0"]), ledger.join_queue()
    lease.record([Process.current()])
    place.publish(UserQueue(place.name, 0, now, [request]))
    assert ledger.try_reserve(Reservation("id", os.geteuid(), ["GPU-0"], now, now + 60, "note"))

    assert_extends(stored_entries(lab), earlier)
    assert list(map(len, stored_entries(lab)["queue"]["wants"])) == [7]  # they unpack each row
    lease.release()
    place.release()


def assert_extends(new, old):
    """The same types in the same places, with fields added only at the end of a list."""
    assert type(new) is type(old)
    if isinstance(old, dict | list):
        for place in old if isinstance(old, dict) else range(len(old)):
            assert_extends(new[place], old[place])


@of_each_release("laptop")
def test_configuration_and_local_state_are_used(lab, snapshot, monkeypatch):
    lab.host(gpus=lab.gpus(2))
    snapshots.restore(lab, snapshot)

    [job] = lab.json("ls")
    assert (job["name"], job["state"], job["target"]) == ("old", "succeeded", "big")
    assert lab.ferry("run", "--", "sh", "-c", "echo $SITE $EPOCHS").stdout == "north 5\n"
    assert [gpu["index"] for gpu in lab.json("show", "latest")["gpus"]] == [1]
    assert lab.ferry("rerun", "old").stdout == "x 0 1\n"
    assert lab.json("pull", job["id"])["files"]
    monkeypatch.setenv("FERRY_HOME", lab.env["FERRY_HOME"])
    assert [checkup["host"] for checkup in results.every(results.DOCTOR)] == ["gpu6"]


def test_what_a_job_without_a_sandbox_wrote_beside_its_copy_is_an_output(lab):
    host = lab.host(gpus=lab.gpus(2))
    snapshots.restore(lab, Path(__file__).parent / "second/laptop.json")
    [work] = host.root.glob("jobs/*/0/worker-0/work")
    lab.write(work / "../runs/model.pt", "weights")
    assert not lab.json("clean")["removed"]
    beside = [path for path in lab.json("pull", "old")["files"] if "/" in path]
    assert beside == ["ferry-parent/runs/model.pt"]
    assert lab.ferry("run", "--from", "old", "--", "cat", "../runs/model.pt").stdout == "weights"


@pytest.mark.parametrize("snapshot", snapshots.releases("*"), ids=lambda path: path.stem)
def test_every_record_carries_a_version(snapshot):
    # `cluster.json` is written and read within one attempt, and `work` is the job's own.
    texts = json.loads(snapshot.read_text())
    records = [name for name, text in texts.items() if text.startswith("{")]
    ours = [name for name in records if "/work/" not in name and "/cluster.json" not in name]
    assert ours and all("version" in json.loads(texts[name]) for name in ours)


def test_more_jobs_than_fit_in_one_answer_are_found_and_cleaned(lab):
    jobs = lab.host(gpus=lab.gpus(2)).root / "jobs"
    snapshots.restore(lab, snapshots.releases("laptop")[-1])
    [model] = os.listdir(jobs)
    copies = [f"copy{number:04}" for number in range(2 * PAGE_OF_JOBS - 1)]
    for job in copies:
        for name in ("0/job.json", "0/worker-0/state.json"):
            text = (jobs / model / name).read_text().replace(model, job)
            lab.write(jobs / job / name, text)

    assert sorted(job["id"] for job in lab.json("ls", "--on", "big")) == sorted([model, *copies])
    assert len(lab.json("ls")) == len(lab.json("clean", "--force")["removed"]) == len(copies) + 1
