"""Scratch that is purged, homes that count files, and what network filesystems do."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuferry.agent.store import quotas
from gpuferry.core.system import records
from tests.bed import needs
from tests.bed.colleagues import Colleagues
from tests.bed.disks import SmallDisk
from tests.bed.file_server import FileServer
from tests.bed.waiting import eventually

pytestmark = pytest.mark.first_contact

MODULES = {f"wide/part{number}.py": "" for number in range(300)}


def purge(folder, pattern):
    """Delete files as a site's purge does, which leaves the folders."""
    found = [path for path in folder.rglob(pattern) if path.is_file()]
    assert found
    for path in found:
        path.parent.chmod(0o700)
        path.unlink()
        path.parent.chmod(0o500 if "environments" in path.parts else 0o700)


@pytest.mark.heavy
def test_a_purged_agent_is_sent_again(lab, gpu6):
    lab.ferry("run", "--", "true")
    purge(gpu6.root / "agents", "clean.*")
    assert len(lab.json("clean")["removed"]) == 1
    purge(gpu6.root, "*")
    assert lab.ferry("run", "--", "echo", "back").stdout == "back\n"


@pytest.mark.heavy
@pytest.mark.parametrize("records_too", [False, True])
def test_a_purged_environment_is_built_again_and_not_from_the_purged_cache(lab, gpu6, records_too):
    lab.index.add("wide", "1.0", files=MODULES)
    lab.write("go.py", "import sys, wide; sys.argv[1:] and __import__(sys.argv[1])")
    run = ("run", "--with", "wide", "go.py")
    lab.ferry(*run)
    wait_for_audits(gpu6)
    for pattern in ("part*", *(("ready.json", "seal.json", "canary") if records_too else ())):
        purge(gpu6.root, pattern)
    assert "building an environment" in lab.ferry(*run, "wide.part7").stderr
    assert "building an environment" not in lab.ferry(*run, "wide.part8").stderr


@pytest.mark.heavy
def test_an_earlier_releases_environment_is_kept_until_it_is_purged(lab, gpu6):
    lab.index.add("wide", "1.0", files=MODULES)
    lab.write("go.py", "import wide.part7")
    run = ("run", "--with", "wide", "go.py")
    lab.ferry(*run)
    [ready] = gpu6.root.glob("environments/*/ready.json")
    earlier = {key: value for key, value in records.read(ready).items() if key != "witnesses"}
    for is_purged in (False, True):
        wait_for_audits(gpu6)
        records.write(ready, earlier)
        if is_purged:
            purge(gpu6.root, "part7.*")
        assert ("building an environment" in lab.ferry(*run).stderr) == is_purged


def limit_files(disk, most):
    subprocess.run(["mount", "-o", f"remount,nr_inodes={most}", disk.path], check=True)


def wait_for_audits(host):
    eventually(lambda: not list(host.root.glob("environments/*/.unaudited/*")))


@pytest.mark.heavy
def test_clean_removes_the_agents_of_other_releases_once_nothing_runs(lab, gpu6):
    job = lab.detach("--", "sleep", "300")
    [own] = (gpu6.root / "agents").iterdir()
    old, recent = (own.with_name(digit * 16) for digit in "01")
    for folder in (old, recent):
        (folder / "gpuferry").mkdir(parents=True)
    for folder in (own, old):
        os.utime(folder, (time.time() - 7200,) * 2)
    lab.ferry("clean")
    assert old.exists()
    lab.ferry("cancel", job)
    lab.ferry("clean")
    assert set(own.parent.iterdir()) == {own, recent}


@pytest.mark.heavy
def test_a_home_that_runs_out_of_files_says_so_and_the_way_out_works(lab):
    lab.index.add("wide", "1.0", files=MODULES)
    lab.write("go.py", "import wide")
    run = ("run", "--on", "gpu6", "--with", "wide", "go.py")
    with SmallDisk(lab.folder / "home", 500) as disk:
        limit_files(disk, 1000)
        lab.host(home=disk.path)
        said = lab.ferry(*run, status=125).stderr
        assert "limit on the number of files" in said and "set `root`" in said
        lab.configure(f'[targets.gpu6]\nroot = "{lab.folder}/scratch"')
        lab.ferry(*run)


@pytest.mark.heavy
def test_tensorflow_is_not_begun_where_too_few_files_are_left(lab):
    lab.index.add("tensorflow", "2.18.0")
    lab.write("go.py", "import tensorflow")
    with SmallDisk(lab.folder / "home", 500) as disk:
        limit_files(disk, 10_000)
        lab.host(home=disk.path)
        said = lab.ferry("run", "--on", "gpu6", "--gpus", "0", "go.py", status=125).stderr
        assert "needs about 49,000 files" in said and "--image" in said


@pytest.mark.heavy
def test_a_volume_that_forces_another_owner(lab):
    server, volume = FileServer(lab), lab.folder / "ann/.gpuferry"
    with Colleagues(lab) as host:
        ann, *_ = host.with_gpus(1)
        volume.mkdir()
        host.as_root(server.mount_command(volume, "allow_other", "uid=1234", "gid=1234"))
        for _ in range(2):
            assert ann.ferry("run", "--", "stat", "-c", "%u", ".").stdout == "1234\n"


@pytest.mark.heavy
@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_a_root_that_another_user_made_is_refused(lab, mode):
    with Colleagues(lab) as host:
        ann, bob, _ = host.with_gpus(1)
        (agents := lab.folder / "ann/.gpuferry/agents").mkdir(parents=True)
        os.chown(agents, bob.uid, bob.uid)
        agents.chmod(mode)
        assert "belongs to another user" in ann.ferry("run", "--", "true", status=125).stderr
        assert not os.listdir(agents)


_READER = """
import pathlib, sys
from gpuferry.core.system import records
print("reading", flush=True)
while (number := records.read(pathlib.Path(sys.argv[1]))["number"]) < 20: pass
"""


@pytest.mark.heavy
def test_a_record_that_another_host_replaces_during_a_read_is_read_again(tmp_path):
    shim, source = tmp_path / "stale.so", Path(__file__).parents[1] / "bed" / "stale.c"
    subprocess.run([needs.program("cc", "gcc"), "-shared", "-fPIC", "-o", shim, source], check=True)
    records.write(record := tmp_path / "state.json", {"number": 0})
    command = [sys.executable, "-c", _READER, record]
    with subprocess.Popen(command, env={"LD_PRELOAD": shim}, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        for number in range(21):
            time.sleep(0.02)
            records.write(record, {"number": number})
    assert reader.returncode == 0


@pytest.mark.parametrize(
    ("report", "room"),
    [
        ("files:/home  9216  10240  20480  0  90000  100000  110000  0\n", (2**20, 10_000)),
        ("     /lustre  4096*  1024  0  6d23h  70  0  100  -\n", (0, 30)),
        ("/dev/sdb1  8  0  0  0  2  0  0  0\n", (10**9, 10**6)),
        ("Disk quotas for user ada (uid 1000): none\n", (10**9, 10**6)),
    ],
)
def test_a_personal_quota_reduces_the_room(report, room):
    assert quotas.within_quota(quotas.Room(10**9, 10**6), report)[:2] == room


@pytest.mark.heavy
def test_a_checkpoint_that_outlives_its_jobs_record_is_named_and_kept(lab, gpu6):
    job = lab.until(lab.detach("--", "sh", "-c", "echo weights > model"), "succeeded")["id"]
    purge(gpu6.root / "jobs", "*.json")
    [model] = gpu6.root.glob(f"jobs/{job}/0/*/work/**/model")
    work = str(gpu6.root / "jobs" / job / "0/worker-0/work")
    assert work in lab.ferry("pull", job, status=125).stderr
    assert work in lab.json("clean")["kept"][0]["reason"] and model.exists()
    lab.ferry("clean", "--force")
    assert not model.exists()
