"""Hosts that reboot, share a home, or run out of things. Each lives in namespaces of its own."""

import os
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.bed import needs
from tests.bed.cgroups import own_group
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy


def new_boot(lab):
    boot_id = lab.folder / f"boot-{uuid.uuid4()}"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    return f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id"


def test_after_a_reboot_the_job_is_lost_and_can_be_resumed(lab):
    host = lab.host(isolation=new_boot(lab), gpus=lab.gpus(1))
    script = "test -e checkpoint || { touch checkpoint; echo up; sleep 300; }"
    secret = {"env": {"TOKEN": "hunter2"}}
    job = lab.detach("--on", "gpu6", "--secret", "TOKEN", "--", "sh", "-c", script, **secret)
    lab.first_line(job)
    host.stop()
    eventually(lambda: not lab.processes())
    host.isolation = new_boot(lab)
    host.start()
    [listed] = lab.json("ls")
    assert (listed["state"], listed["reason"]) == ("lost", "gpu6 was restarted")
    assert not list(host.root.rglob("secrets.json"))
    lab.ferry("resume", job, **secret)


def test_two_hosts_that_share_a_home(lab):
    one = lab.host("gpu4", isolation=new_boot(lab))
    other = lab.host("gpu6", isolation=new_boot(lab), home=one.home)
    lab.index.add("tiny", "1.0")
    lab.write("job.py", "import os, time, tiny; print(os.uname().nodename); time.sleep(300)")
    clients = [
        lab.start("run", "-d", "--on", on, "--with", "tiny", "job.py") for on in ("gpu4", "gpu6")
    ]
    jobs = [client.communicate()[0].decode().strip() for client in clients]
    assert [lab.first_line(job) for job in jobs] == ["gpu4", "gpu6"]
    assert len(os.listdir(one.root / "environments")) == 1
    assert [job["state"] for job in lab.json("ls", "--on", "gpu6")] == ["running", "running"]
    assert lab.json("clean", "--on", "gpu6", "--force")["removed"] == []
    assert lab.json("cancel", "--on", "gpu6", jobs[0])[0]["state"] == "cancelled"
    assert lab.json("show", jobs[1])["state"] == "running"

    other.stop()
    eventually(lambda: "ferry-supervise" not in lab.processes().values())
    for heartbeat in one.root.glob(f"jobs/{jobs[1]}/0/*/supervisor/*"):
        os.utime(heartbeat, (0, 0))
    assert lab.json("show", "--on", "gpu4", jobs[1])["stale"]
    assert "gone silent" in lab.ferry("wait", "--on", "gpu4", jobs[1], status=125).stderr
    resumed = lab.ferry("resume", "-d", "--on", "gpu4", jobs[1]).stdout.strip()
    assert lab.first_line(resumed) == "gpu4"
    assert lab.json("clean", "--on", "gpu4", "--force", jobs[1])["removed"] == [jobs[1]]


def test_a_full_disk(lab):
    lab.host(isolation=f"mount -t tmpfs -o size=8m small {lab.folder}/gpu6/home")
    lab.configure('default = "gpu6"')
    lab.write("big", os.urandom(10**7))
    assert "is free" in lab.ferry("run", "--", "true", status=125).stderr
    lab.write(".ferryignore", "big")

    lab.write("chatty.py", "for _ in range(20_000): print('x' * 1000)")
    for what in (["chatty.py"], ["--", "python3", "chatty.py"]):
        lab.ferry("wait", lab.detach(*what))
        assert len(lab.json("clean")["removed"]) == 1

    lab.write("save.py", "open('model', 'wb').write(bytes(10**7))")
    assert "disk on gpu6 is full" in lab.ferry("run", "save.py", status=1).stderr
    fill = ["ssh", "-F", lab.ssh_config, "gpu6", "cat /dev/zero > filler"]
    assert b"No space left" in subprocess.run(fill, capture_output=True).stderr
    assert len(lab.json("clean", "--force")["removed"]) == 1


@pytest.mark.parametrize("may_linger", [True, False])
def test_a_host_that_kills_at_logout(lab, cgroup, may_linger):
    needs.program("loginctl", "libpam-systemd dbus")
    systemd = Path(__file__).parents[1] / "bed" / "systemd.sh"
    init = f"bash {systemd} {cgroup()} {'yes' if may_linger else 'no'}"
    lab.host(isolation="true", init=init, settings="UsePAM yes")
    gate, wait = lab.gate()
    lab.write("job.py", f"print('up')\n{wait}")
    started = lab.ferry("run", "-q", "-d", "--on", "gpu6", "job.py")
    assert ("gpu6 kills your processes at logout" in started.stderr) != may_linger
    lab.first_line("latest")
    lab.hang_up()
    eventually(lambda: "ferry-standby" not in lab.processes().values())  # logind has struck
    gate.touch()
    lab.ferry("wait", "latest", status=0 if may_linger else 143)


def test_a_job_killed_for_memory_says_so_and_its_neighbour_does_not(lab, cgroup):
    group, other_group = cgroup("memory"), cgroup("memory")
    limits = [*group.glob("memory.max"), *group.glob("memory.limit_in_bytes")]
    (limits or needs.missing("needs the memory controller"))[0].write_text("200M")
    for name, each in (("gpu6", group), ("other", other_group)):
        lab.host(name, login=f'echo $$ > {each}/cgroup.procs && eval "$SSH_ORIGINAL_COMMAND"')
    gate, wait = lab.gate()
    lab.write("neighbour.py", f"import os\nprint('up')\n{wait}\nos.kill(os.getpid(), 9)")
    lab.first_line(neighbour := lab.detach("--on", "other", "neighbour.py"))
    lab.write("job.py", "hoard = [b'x' * 10**7 for _ in range(100)]")
    assert "more memory than" in lab.ferry("run", "--on", "gpu6", "job.py", status=137).stderr
    killed = lab.ferry("run", "--", "sh", "-c", "kill -9 $$", status=137)
    assert "more memory than" not in killed.stderr
    gate.touch()
    assert "more memory than" not in lab.ferry("wait", neighbour, status=137).stderr


@pytest.fixture
def cgroup(lab):
    with ExitStack() as groups:
        yield lambda controller="": groups.enter_context(own_group(controller))
        lab.shut_down()
