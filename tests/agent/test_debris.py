"""What a kill at the wrong moment leaves, and what must not come of it."""

import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system import tempfiles
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.locks import FileLock
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually, parent_of

LEAVE_DRAFTS = """
import pathlib, sys
from gpuferry.core.system import tempfiles
for path in map(pathlib.Path, sys.argv[1:]):
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfiles.name_for(path).touch()
"""


def test_clean_removes_what_the_dead_left_and_spares_the_living(lab):
    host = lab.host(gpus=lab.gpus(1))
    lab.configure('default = "gpu6"')
    lab.ferry("run", "--", "touch", "output")
    [job], [ledger] = host.root.glob("jobs/*"), host.ledger.iterdir()
    places = [host.root / "pins", host.root / "claims/clean", host.root / "jobs/halfmade", ledger]
    places += [lab.home / "ferry/state/jobs", lab.runs]
    subprocess.run([sys.executable, "-c", LEAVE_DRAFTS, *(p / "0" for p in places)], check=True)
    halves = [host.root / "jobs/halfgone/0/worker-0/state.json", ledger / "half.lock"]
    halves += [lab.runs / ".partial" / job.name / "piece"]
    halves += [next(host.root.glob("queues/*/jobs")) / "halfgone.preparing"]
    living = [
        tempfiles.name_for(host.root / "pins/0"),
        tempfiles.name_for(host.root / "jobs/coming/0"),
    ]
    for path in halves + living:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    lab.ferry("clean")
    assert sorted(lab.folder.rglob("*.tmp")) == sorted(living)
    assert not any(map(Path.exists, halves))
    assert os.listdir(host.root / "jobs") == ["coming"]


def test_another_machines_draft_lasts_for_a_day(tmp_path):
    (draft := tmp_path / ".state.json.00000000-1-0123456789ab.tmp").touch()
    (tmp_path / "notes.tmp").touch()
    assert not list(tempfiles.abandoned_in(tmp_path))
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() - tempfiles.DAY_S - 1,) * 2)
    assert list(tempfiles.abandoned_in(tmp_path)) == [draft]


def test_jobs_start_when_the_process_that_forks_them_has_been_killed(lab, gpu6):
    lab.ferry("run", "--", "true")

    def launchers():
        standing = [pid for pid, name in lab.processes().items() if name == "ferry-standby"]
        return [pid for pid in standing if parent_of(pid) in standing]

    os.kill(eventually(launchers)[0], signal.SIGKILL)
    assert lab.ferry("run", "--", "echo", "ran").stdout == "ran\n"


def test_a_job_that_was_refused_is_not_left_to_run_later(lab):
    host = lab.host(gpus=lab.gpus(1))
    lab.ferry("run", "--on", "gpu6", "--", "true")
    [waitlist] = host.root.glob("queues/*/jobs")
    waitlist.rmdir()
    waitlist.touch()  # so that it fails after the job's folder is made
    lab.ferry("run", "--on", "gpu6", "--", "true", status=125)
    assert len(os.listdir(host.root / "jobs")) == 1


def test_a_job_that_is_sent_again_after_it_was_cleaned_does_not_run_again(lab, gpu6):
    lab.ferry("run", "--", "true")
    [job] = Job.each(Root(gpu6.root))
    lab.ferry("clean")
    with pytest.raises(NoSuchJob, match="has ended already"):  # on which a watchdog gives up
        Job.create(job.root, job.plan, {})


def test_clean_keeps_a_job_while_its_logs_are_read(lab, gpu6):
    job = lab.detach("--", "head", "-c", "60M", "/dev/urandom")  # zeros would all fit in flight
    lab.until(job, "succeeded")
    reader = lab.start("logs", job)
    select.select([reader.stdout], [], [])
    assert lab.json("clean")["kept"] == [{"id": job, "reason": "its logs are being read"}]
    assert len(reader.stdout.read()) == 60 * 2**20 and reader.wait() == 0
    assert lab.json("clean")["removed"] == [job]


def test_a_claim_does_not_grow_for_ever(tmp_path):
    for _ in range(300):
        with FileLock(tmp_path).holding(pytest.fail):
            pass
    assert len(os.listdir(tmp_path)) < 250 and FileLock(tmp_path).generation() == 300


def test_what_a_killed_command_left_in_a_record_goes_although_its_job_went_earlier(lab, gpu6):
    lab.ferry("run", "--", "true")
    folder = (lab.runs / "latest/.ferry").resolve()
    lab.ferry("clean")
    dead = subprocess.run(["sh", "-c", "echo $$"], capture_output=True, text=True).stdout.strip()
    name = tempfiles.name_for(folder / "stdout.log").name.replace(f"-{os.getpid()}-", f"-{dead}-")
    (folder / name).touch()
    lab.ferry("run", "--", "true")
    lab.ferry("clean")
    assert not (folder / name).exists()


def test_a_node_that_was_killed_while_ending_still_ends(lab):
    hosts = [lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1)) for name in "ab"]
    holder = lab.until(lab.detach("--on=a", "--", "sleep", "300"), "running")["id"]
    job = lab.detach("--on=a,b", "--nodes=2", "--launcher=none", "--", "true")
    [secrets] = hosts[1].root.glob("jobs/*/0/secrets.json")
    lab.kill("ferry-guard", "ferry-supervise")
    secrets.unlink()  # which comes just before its last status
    lab.ferry("cancel", job, holder)
    eventually(lambda: not lab.json("clean", "--on=a,b")["kept"])
    assert not [path for host in hosts for path in host.root.glob("jobs/*")]


def test_a_job_whose_secrets_are_gone_does_not_run_without_them(lab):
    host = lab.host()
    gate, waiting = lab.gate()
    first = lab.detach("--on=gpu6", "--", "python", "-c", waiting)
    arguments = ["--on=gpu6", "--after", first, "--secret=TOKEN", "--", "echo", "ran"]
    job = lab.detach(*arguments, env={"TOKEN": "hunter2"})
    (host.root / "jobs" / job / "0/secrets.json").unlink()
    gate.touch()
    done = lab.ferry("attach", job, status=125)
    assert (done.stdout, "its secrets have been deleted" in done.stderr) == ("", True)
    assert lab.ferry("resume", job, env={"TOKEN": "hunter2"}).stdout == "ran\n"
