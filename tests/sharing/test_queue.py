"""The queue, as one user meets it."""

import json
import os
import signal
import subprocess

import pytest

from gpuferry.core.system.processes import Process
from tests.bed import needs
from tests.bed.waiting import eventually

HOLD = ("--", "sleep", "300")


def ferry_processes(lab):
    return sorted(
        n for n in lab.processes().values() if n.startswith("ferry-") and n != "ferry-standby"
    )


def test_jobs_wait_in_order_as_files_and_the_dispatcher_goes_when_idle(lab, rig):
    rig(1)
    holder = lab.detach(*HOLD)
    lab.until(holder, "running")
    jobs = [lab.detach("--", "sh", "-c", f"echo {n} >>{lab.folder}/order") for n in range(5)]
    eventually(lambda: [job["place"] for job in lab.json("ls")] == [5, 4, 3, 2, 1, None])
    assert "queued (#2)" in (listing := lab.ferry("ls").stdout) and "GPU 0 is held by" in listing
    lone = ["ferry-dispatch", "ferry-guard", "ferry-guard", "ferry-keeper", "ferry-supervise"]
    eventually(lambda: ferry_processes(lab) == lone)

    lab.ferry("cancel", jobs[2], holder)
    lab.ferry("wait", jobs[-1])
    assert (lab.folder / "order").read_text().split() == ["0", "1", "3", "4"]
    eventually(lambda: not ferry_processes(lab) and not list(lab.folder.glob("gpu6/ledger/*/*")))


def test_a_job_that_is_still_being_prepared_keeps_its_turn(lab, rig):
    gpus = rig(1)
    gate, wait = lab.gate()
    lab.write("slow/backend.py", f"{wait}\nraise SystemExit(1)")
    build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    lab.write(
        "slow/pyproject.toml", f"{build}\n[project]\nname = 'slow'\ndynamic = ['dependencies']"
    )
    first = lab.detach("--with", "./slow", "--", "true")
    second = lab.detach("--", "true")
    lab.until(second, "queued")
    assert (
        lab.json("show", first)["state"] == "preparing" and not lab.json("show", second)["started"]
    )
    assert not list(gpus.host.ledger.glob("*/*.json"))  # so it holds up no colleague
    gate.touch()
    lab.ferry("wait", second)


def test_any_contact_revives_a_killed_dispatcher(lab, rig):
    gpus = rig(1)
    gpus[0].processes = [(os.getpid(), "C", 300)]
    gpus.publish()
    lab.detach("--", "touch", lab.folder / "ran")
    eventually(lambda: ferry_processes(lab) == ["ferry-dispatch", "ferry-guard"])
    lab.kill("ferry-dispatch", "ferry-guard")
    gpus[0].processes = []
    gpus.publish()
    lab.ferry("gpus")
    eventually((lab.folder / "ran").exists)


def test_a_dispatcher_of_an_earlier_release_gives_way_to_one_that_knows_the_job(lab, rig):
    gpus = rig(1)
    lab.until(holder := lab.detach(*HOLD), "running")
    earlier = lab.adopt(subprocess.Popen(["sleep", "300"]))
    [queue] = gpus.host.root.glob("queues/*")
    lab.write(queue / "dispatcher/1", json.dumps({"holder": Process.find(earlier.pid)}))
    lab.until(lab.detach("--", "touch", lab.folder / "ran"), "queued")
    assert earlier.wait() == -signal.SIGKILL
    lab.ferry("cancel", holder)
    eventually((lab.folder / "ran").exists)


def test_a_local_job_keeps_its_own_variables_while_it_waits(lab):
    gpus = lab.gpus(1)
    env = {"PATH": f"{gpus.folder}:{lab.env['PATH']}"}
    holder = lab.detach(*HOLD, env=env)
    jobs = [lab.detach("--", "printenv", "MINE", env={**env, "MINE": name}) for name in "ab"]
    lab.until(jobs[1], "queued")
    lab.ferry("cancel", holder)
    assert [lab.ferry("attach", job).stdout for job in jobs] == ["a\n", "b\n"]
    assert not list(lab.home.glob(".gpuferry/jobs/*/0/variables.json"))


def test_a_stopped_waiter_blocks_nobody(lab, rig):
    gpus = rig(1)
    lab.configure('default = "gpu6"\n[targets.other]\non = "gpu6"\nroot = "other"')
    holder = lab.detach(*HOLD)
    stuck = lab.detach("--on", "other", "--", "true")
    eventually(lambda: lab.json("show", stuck)["place"])

    def sole_dispatcher():
        found = [pid for pid, name in lab.processes().items() if name == "ferry-dispatch"]
        return len(found) == 1 and found[0]

    dispatcher = eventually(sole_dispatcher)  # a job has its place before its dispatcher starts
    os.kill(dispatcher, signal.SIGSTOP)
    lab.ferry("cancel", holder)
    assert lab.ferry("run", "--", "printenv", "FERRY_LEASE").stdout == f"{gpus[0].uuid}\n"
    os.kill(dispatcher, signal.SIGCONT)
    lab.ferry("wait", stuck)


@pytest.mark.heavy
def test_after_a_reboot_no_lease_is_left_and_the_queue_goes_on(lab):
    boot = lab.folder / "boot"
    boot.write_text("first\n")
    host = lab.host(
        gpus=lab.gpus(1), isolation=f"mount --bind {boot} /proc/sys/kernel/random/boot_id"
    )
    lab.configure('default = "gpu6"')
    running, waiting = lab.detach(*HOLD), lab.detach("--", "true")
    lab.until(waiting, "queued")
    lab.hang_up()
    host.stop()
    boot.write_text("second\n")
    host.start()
    lab.ferry("wait", waiting)
    assert lab.json("show", running)["state"] == "lost"


def test_sharing_jobs_are_packed_and_told_to_take_only_their_part(lab, rig):
    gpus = rig(2)
    share = ("--share", "--gpu-memory", "16G")
    show = "import json, os, time; print(json.dumps(dict(os.environ))); time.sleep(99)"
    lab.write("show.py", show)
    seen = [json.loads(lab.first_line(lab.detach(*share, "show.py"))) for _ in range(3)]
    assert [each["FERRY_LEASE"] for each in seen] == [gpus[0].uuid, gpus[0].uuid, gpus[1].uuid]
    assert seen[0]["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert float(seen[0]["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == pytest.approx(0.38)
    assert "GPU 0 is shared by" in lab.until(lab.detach("--", "true"), "queued")["reason"]


def test_gpu_memory_is_by_nominal_size(lab, rig):
    gpus = rig(2)
    gpus[0].total_mib, gpus[1].total_mib = 11178, 12067
    gpus.publish()
    done = lab.ferry("run", "--gpu-memory", "12G", "--", "printenv", "FERRY_LEASE")
    assert done.stdout == f"{gpus[1].uuid}\n"
    assert "11G" in lab.ferry("run", "--gpu-memory", "13G", "--", "true", status=125).stderr
    assert "--gpu-memory" in lab.ferry("run", "--share", "--", "true", status=2).stderr


def test_a_process_name_cannot_steer_the_terminal(lab, rig):
    gpus = rig(1)
    rename = r"printf 'a\033[2J\nb' >/proc/$$/comm; echo; read end"
    # Not a job, since ferry stops one that uses a GPU outside its lease.
    with subprocess.Popen(
        rename, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        gpus[0].processes = [(other.pid, "C", 300)]
        gpus.publish()
        assert "a?[2J?b)" in lab.until(lab.detach("--", "true"), "queued")["reason"]


@pytest.mark.heavy
def test_all_of_it_works_on_the_oldest_python(lab, rig):
    python = rig(1).host.bin / "python3"
    python.unlink()
    python.symlink_to(os.path.realpath(needs.oldest_python()))
    lab.ferry("reserve", "--for", "1h")
    lab.write(
        "a.py", "import json, sys; json.dump({'v': sys.version_info[1]}, open('metrics.json', 'w'))"
    )
    words = ("--on", "gpu6,gpu6", "--grid", "x=1,2", "--metric", "v", "a.py", "{x}")
    assert lab.ferry("sweep", *words).stdout.endswith(" 8\n")
    lab.ferry("release")
