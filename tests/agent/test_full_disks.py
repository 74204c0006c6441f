"""A disk that fills at a bad moment."""

import os
import shutil
import time

import pytest

from tests.bed.disks import SmallDisk
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy


@pytest.fixture
def disk(lab):
    with SmallDisk(lab.folder / "gpu6" / "home", 16) as disk:
        lab.host(gpus=lab.gpus(1))
        lab.configure('default = "gpu6"')
        yield disk


@pytest.mark.parametrize("what", [["job.py"], ["--", "python3", "job.py"]])
def test_a_gap_in_a_log_is_named_and_the_exit_status_survives(lab, disk, what):
    gate, wait = lab.gate()
    lab.write("job.py", f"print('up')\n{wait}\nprint('x' * 100_000)\nraise SystemExit(7)")
    job = lab.detach(*what)
    lab.first_line(job)
    assert "missing" not in lab.ferry("logs", job).stderr
    next(disk.path.rglob("ballast")).unlink()  # another program has taken that room too
    with disk.full():
        gate.touch()
        eventually(lambda: list(disk.path.rglob("exited-7")))
    assert "missing from its log" in lab.ferry("wait", job, status=7).stderr
    assert "missing from its log" in lab.ferry("logs", job).stderr
    assert lab.json("show", job)["log_gap"]


@pytest.mark.parametrize("size", [10_000, 100_000])
def test_what_native_code_prints_in_a_short_shortage_is_kept_or_its_gap_named(lab, disk, size):
    (full, until_full), (freed, until_freed) = lab.gate("full"), lab.gate("freed")
    printed = lab.folder / "printed"
    native = f"os.system('head -c {size} /dev/zero; touch {printed}')"
    lab.write("job.py", f"import os\nprint()\n{until_full}\n{native}\n{until_freed}")
    lab.first_line(job := lab.detach("job.py"))
    [log] = disk.path.rglob("stdout")
    eventually(lambda: log.with_name("stderr").stat().st_blocks)
    with disk.full():
        full.touch()
        eventually(printed.exists if size < 2**15 else log.with_name("gap").exists)
    eventually(printed.exists)
    freed.touch()
    lab.ferry("wait", job)
    is_whole = len(lab.ferry("logs", job).stdout) == size + 1
    assert is_whole == (size < 2**15) != lab.json("show", job)["log_gap"]
    assert log.with_name("stderr").stat().st_blocks <= 8  # what was set aside is given back


def test_outputs_fetched_from_a_full_disk_can_be_cleaned(lab, disk):
    lab.ferry("run", "--no-pull", "--", "sh", "-c", "echo a > a; echo b > b")
    with disk.full():
        lab.ferry("pull", "latest", "a")
        assert not lab.json("clean")["removed"]
        disk.fill()
        lab.ferry("pull", "latest")
        assert lab.json("clean")["removed"]


def test_a_pull_onto_a_full_disk_goes_on_later(lab, gpu6):
    lab.ferry("run", "--no-pull", "--", "sh", "-c", "echo a > a")
    with SmallDisk(lab.runs, 1) as disk:
        with disk.full():
            assert "disk here is full" in lab.ferry("pull", "latest", status=125).stderr
        lab.ferry("pull", "latest")
        assert (lab.runs / ".gitignore").read_text() == "*\n"


def test_an_upload_that_runs_out_of_room_frees_it_for_the_job_that_runs(lab):
    with SmallDisk(lab.folder / "gpu6" / "home", 32) as disk:
        relay = lab.host(relay={}).relay
        lab.configure('default = "gpu6"')
        gate, wait = lab.gate()
        lab.write("job.py", f"print()\n{wait}\nopen('model', 'wb').write(bytes(6 * 10**6))")
        lab.first_line(job := lab.detach("job.py"))
        for number in range(3):
            lab.write(f"part{number}", os.urandom(4 * 10**6))
        with relay.stalling_after(3 * 10**6) as stall:
            client = lab.start("run", "--", "true")
            stall()
            eventually(lambda: list(disk.path.glob(".gpuferry/partial/*")))
            free = shutil.disk_usage(disk.path).free
            (disk.path / "a colleague's").write_bytes(bytes(free - 7 * 10**6))
        assert b"is full" in client.communicate()[1]
        gate.touch()
        lab.ferry("wait", job)


def test_a_retry_waits_for_the_full_disk_that_failed_the_last_attempt(lab, disk):
    gate, wait = lab.gate()
    lab.write("job.py", f"import os\nprint()\n{wait}\nexit(os.environ['FERRY_ATTEMPT'] == '1')")
    lab.first_line(job := lab.detach("--retries=1", "job.py"))
    [first] = disk.path.rglob("attempts/1")
    with disk.full():
        gate.touch()
        eventually(lambda: list(first.glob("exit*")))
        until = time.monotonic() + 2  # for all of which another program takes what comes free
        while time.monotonic() < until:
            disk.fill()
    assert lab.json("wait", job)[0]["attempt"] == 2


def test_a_queued_job_waits_for_the_disk_that_is_full_when_its_turn_comes(lab, disk):
    gate, wait = lab.gate()
    lab.write("job.py", f"print()\n{wait}")
    lab.first_line(first := lab.detach("job.py"))
    lab.until(second := lab.detach("job.py"), "queued")
    with disk.full():
        gate.touch()
        eventually(lambda: list(disk.path.glob(f".gpuferry/jobs/{first}/**/exit*")))
        until = time.monotonic() + 2
        while time.monotonic() < until:
            disk.fill()
    assert lab.json("wait", second)[0]["attempt"] == 1
