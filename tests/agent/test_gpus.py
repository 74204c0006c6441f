"""Choosing, leasing and keeping to GPUs. The hardware is a stand-in; all the rest is real."""

import getpass
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest

from gpuferry.agent.gpus.procfs import sees_drivers_pids
from gpuferry.core.model.gpu import PROHIBITED, GpuRequest
from gpuferry.core.system.processes import Process
from gpuferry.jobs import connections
from gpuferry.plan.config import Target
from tests.bed.gpus import LAUNCHER, StandInGpu
from tests.bed.waiting import eventually

SHOW = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
HOLD = ("--", "sh", "-c", "sleep 300 & echo $!; wait")


@pytest.fixture
def rig(lab):
    """Makes the default target a host with GPUs, and returns them."""

    def make(number, readers=("smi",), settings="", **options):
        gpus = lab.gpus(number, readers)
        lab.host(gpus=gpus, **options)
        lab.configure(f'default = "gpu6"\n[targets.gpu6]\n{settings}')
        return gpus

    return make


@pytest.mark.parametrize("reader", ["nvml", "smi"])
def test_a_free_gpu_is_taken(lab, rig, reader):
    gpus = rig(5, [reader])
    gpus[0].processes = [(os.getpid(), "M+C", 300)]  # a colleague, without ferry and through MPS
    gpus[1].used_mib = 9000  # in a container
    gpus[2].used_mib, gpus[2].processes = 2400, [(1, "G", 1100), (1 << 23, "C+G", 300)]  # a desktop
    gpus[4].lost = True
    gpus.publish()
    assert lab.ferry("run", *SHOW).stdout == "3\n"
    assert lab.ferry("run", "--gpus", "a100:2", *SHOW).stdout == "2,3\n"
    assert [gpu["index"] for gpu in lab.json("show", "latest")["gpus"]] == [2, 3]
    assert lab.ferry("run", "--gpus", "0", *SHOW).stdout == "\n"
    assert "broken" in lab.ferry("run", "--gpu-ids", "4", *SHOW, status=125).stderr


@pytest.mark.parametrize(
    ("reader", "driver", "used_mib"),
    [("nvml", "550.54.14", 4), ("nvml", "470.82.01", 604), ("smi", "550.54.14", 4)],
)
def test_memory_and_compute_mode_are_read(lab, reader, driver, used_mib):
    gpus = lab.gpus(3, [reader])
    gpus.driver, gpus[0].compute_mode = driver, "Prohibited"
    gpus[1].compute_mode, gpus[2].total_mib = "Exclusive_Process", None
    gpus.publish()
    script = """if True:
        import pickle, sys
        from gpuferry.agent.gpus.reading import read_gpus
        pickle.dump(read_gpus().gpus, sys.stdout.buffer)
    """
    env = {"PATH": str(gpus.folder), **gpus.env}
    read = pickle.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    prohibited, exclusive, unified = read
    assert prohibited.fault == PROHIBITED and exclusive.memory_used_mib == used_mib
    assert GpuRequest(1).candidates(read) == [exclusive, unified]
    assert GpuRequest(1, memory_mib=512, shares=True).candidates(read) == [unified]
    assert unified.memory_total_mib == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 20
    assert not unified.is_busy and [gpu.device for gpu in read] == ["0", "1", "2"]


def test_a_process_that_is_named_as_the_obstacle_can_be_ignored(lab, rig):
    gpus = rig(1)
    gpus[0].processes = [(os.getpid(), "C", 300)]
    gpus.publish()
    minding = lab.detach(*SHOW)
    name = lab.until(minding, "queued")["reason"].rpartition(", ")[2].rstrip(")")
    lab.configure(f'default = "gpu6"\n[targets.gpu6]\nignore-processes = ["{name}"]')
    assert [gpu["state"] for gpu in lab.json("gpus")] == ["free"]
    assert lab.ferry("run", *SHOW).stdout == "0\n"
    assert lab.json("show", minding)["state"] == "queued"
    lab.ferry("cancel", minding)
    sharing = lab.detach("--share", "--gpu-memory", "40G", *SHOW)
    assert "GPU 0 has too little memory left" in lab.until(sharing, "queued")["reason"]


def test_the_lock_of_a_lease_is_not_a_file_that_the_job_wrote(lab, rig):
    rig(1)
    assert "written" not in lab.ferry("run", "--", "sleep", "1.5").stderr


@pytest.mark.parametrize("reader", ["nvml", "smi"])
def test_mig_instances_are_listed_and_taken_one_by_one(lab, rig, reader):
    gpus = rig(1, [reader])
    gpus[0].instances = [StandInGpu(f"MIG-{letter * 8}") for letter in "abc"]
    gpus[0].instances[0].processes = [(os.getpid(), "C", 300)]
    gpus.publish()
    lab.until(lab.detach(*HOLD), "running")
    listed = [(gpu["uuid"][4], gpu["state"], gpu["capability"]) for gpu in lab.json("gpus")]
    assert listed == [("a", "busy", "8.0"), ("b", "busy", "8.0"), ("c", "free", "8.0")]
    assert lab.ferry("run", *SHOW).stdout == "MIG-cccccccc\n"
    lab.ferry("run", "--gpus", "2", *SHOW, status=125)


def test_gpus_shows_every_host_that_answers(lab, rig):
    gpus = rig(3)
    gpus[0].processes, gpus[1].lost = [(os.getpid(), "C", 300)], True
    gpus.publish()
    lab.host("cpu1")
    lab.host("down").stop()
    done = lab.ferry("gpus", "--on", "down,gpu6,cpu1")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["HOST", *["gpu6"] * 3]
    assert "cannot reach down" in done.stderr and "cpu1 has no NVIDIA GPU" in done.stderr
    listed = [(gpu["index"], gpu["state"], gpu["users"]) for gpu in lab.json("gpus")]
    assert listed == [(0, "busy", [getpass.getuser()]), (1, "broken", []), (2, "free", [])]
    lab.ferry("gpus", "--on", "down", status=125)


def test_the_stack_is_planned_for_the_hosts_gpu_and_refused_before_any_download(lab, rig):
    gpus = rig(1)
    gpus.driver, gpus[0].capability = "470.82.01", "3.7"
    gpus.publish()
    lab.write("train.py", "import tensorflow")
    assert [lab.json("env", "train.py")[key] for key in ("version", "cuda")] == ["2.14.1", "11.8"]
    imagined = lab.json("env", "train.py", "--driver", "550.54.14", "--capability", "sm_86")
    assert (imagined["python"], imagined["cuda"]) == ("3.12", "12.5")
    said = lab.ferry("run", "--with", "tensorflow==2.18.1", "train.py", status=125).stderr
    assert "gpu6 has 3.7" in said and "--with 'tensorflow==2.14.1'" in said
    assert lab.json("ls", "--on", "gpu6") == []


def test_nvidia_smi_answers_when_the_library_crashes(lab, rig):
    gpus = rig(1, ["nvml", "smi"])
    gpus.nvml_crashes = True
    gpus.publish()
    assert lab.ferry("run", *SHOW).stdout == "0\n"


@pytest.mark.parametrize("source", ["libnvidia-ml.so.1", "{}/nvidia-smi"])
def test_a_hung_driver_costs_a_bounded_wait(lab, source):
    gpus = lab.gpus(1, ["nvml", "smi"])
    (gpus.folder / "nvml.txt").write_text("hang\n")
    (gpus.folder / "nvidia-smi").write_text("#!/bin/sh\nexec /bin/sleep 300\n")
    script = f"""if True:
        from gpuferry.agent.gpus import reading
        reading._sources, reading.DRIVER_TIME_LIMIT_S = lambda: [{source.format(gpus.folder)!r}], 3
        print(reading.read_gpus().fault)
    """
    said = subprocess.check_output([sys.executable, "-c", script], env={**lab.env, **gpus.env})
    assert b"did not answer" in said


def ask(backend, _):
    return backend.gpus()


def test_a_host_that_hangs_hides_no_other(lab, rig, monkeypatch):
    rig(1)
    frozen = lab.host("frozen", relay={})
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    targets = [Target(name, name) for name in ("frozen", "gpu6")]
    connections.query_all(
        targets[1:], ask
    )  # so that the time allowed below need not cover a first contact
    monkeypatch.setattr(connections, "PATIENCE_S", 8)
    with frozen.relay.stalling_after(1):
        answers = connections.query_all(targets, ask)
    assert "no answer" in answers["frozen"].message
    assert answers["gpu6"][0]["state"] == "free"


def test_a_host_whose_agent_is_up_is_given_time_for_its_driver(monkeypatch):
    patience_has_run_out = threading.Event()

    class SlowHost(nullcontext):
        link = property(lambda self: self)

        @property
        def is_up(self):
            patience_has_run_out.set()
            return True

        def __enter__(self):
            return self

    monkeypatch.setattr(connections, "PATIENCE_S", 1)
    monkeypatch.setattr(connections.backends, "connect", SlowHost)
    answers = connections.query_all([Target("a", "a")], lambda *_: patience_has_run_out.wait())
    assert answers == {"a": True}


@pytest.mark.parametrize("reader", ["nvml", "smi"])
def test_a_broken_driver_never_turns_into_a_cpu_run(lab, rig, reader):
    gpus = rig(1, [reader])
    lab.ferry("run", *SHOW)
    gpus.mismatch = True
    gpus.publish()
    done = lab.ferry("run", *SHOW, status=125)
    assert "mismatch" in done.stderr and "reboot" in done.stderr
    gpus.mismatch = False
    gpus.publish()
    lab.ferry("run", *SHOW)


def test_impossible_requests_are_refused_at_once(lab, rig):
    rig(3, settings="allowed-gpu-ids = [1, 2]")
    assert lab.ferry("run", *SHOW).stdout == "1\n"
    assert "allowed-gpu-ids" in lab.ferry("run", "-d", "--gpu-ids", "0", *SHOW, status=125).stderr
    for request in ("3", "A10:1"):
        assert (
            "0: NVIDIA A100" in lab.ferry("run", "-d", "--gpus", request, *SHOW, status=125).stderr
        )


def test_a_login_node_is_refused(lab):
    lab.host(env={"SLURM_CONF": lab.write("slurm.conf")})
    assert "slurm:gpu6" in lab.ferry("run", "--on", "gpu6", *SHOW, status=125).stderr
    lab.ferry("run", "--on", "gpu6", "--gpus", "0", *SHOW)


@pytest.mark.parametrize(("device", "seen"), [("GPU-1aaaaaaa", "1"), ("MIG-5c89", "MIG-5c89")])
def test_the_hosts_own_visible_devices_are_opaque_and_kept_to(lab, rig, device, seen):
    rig(2, env={"CUDA_VISIBLE_DEVICES": device})
    assert lab.ferry("run", *SHOW).stdout == f"{seen}\n"


def test_a_waiting_job_says_for_whom_and_runs_the_code_as_submitted(lab, rig):
    gpus = rig(2)
    gpus[1].processes = [(os.getpid(), "C", 300)]
    gpus.publish()
    holder = lab.detach(*HOLD)
    lab.until(holder, "running")
    lab.write("job.py", "print('as submitted')")
    job, doomed = lab.detach("job.py"), lab.detach("job.py")
    me = getpass.getuser()
    assert lab.until(job, "queued")["reason"] == (
        f"waiting for 1 GPU: GPU 0 is held by {me}, GPU 1 is used by {me} outside ferry"
        f" (process {os.getpid()}, {Process.current().name})"
    )
    lab.write("job.py", "print('edited')")
    assert lab.json("cancel", doomed)[0]["started"] is None
    lab.ferry("cancel", holder)
    assert lab.ferry("attach", job).stdout == "as submitted\n"


def test_racing_jobs_never_share_a_gpu(lab, rig):
    rig(2)
    seat = f"{lab.folder}/$CUDA_VISIBLE_DEVICES"
    script = f"mkdir {seat}; sleep .4; rmdir {seat}"
    racers = [lab.start("run", "--", "sh", "-ec", script) for _ in range(8)]
    for racer in racers:
        assert racer.wait() == 0, racer.stderr.read().decode()
    eventually(lambda: not list(lab.folder.glob("gpu6/ledger/*/*")))


def test_a_lease_lasts_as_long_as_the_jobs_last_process(lab, rig):
    rig(1)
    grandchild = int(lab.first_line(lab.detach(*HOLD)))
    [entry] = lab.folder.glob("gpu6/ledger/*/*.json")
    eventually(lambda: f"[{grandchild}," in entry.read_text())
    lab.kill("ferry-guard", "ferry-supervise", "ferry-keeper", "sh")
    job = lab.detach(*SHOW)
    lab.until(job, "queued")
    os.kill(grandchild, signal.SIGKILL)
    lab.ferry("wait", job)


def test_cuda_stays_in_the_lease_however_a_launcher_deals_it_out(lab, rig):
    gpus = rig(4, ["nvml", "cuda"])
    done = lab.ferry("run", "--gpu-ids", "1,2", lab.write("launch.py", LAUNCHER))
    first, second = (gpus[number].uuid for number in (1, 2))
    assert json.loads(done.stdout) == {
        "numbers": [1, 2],
        "whole": [first, second],
        "by entry": [[first], [second]],
        "by position": [[second], [first]],
        "hard-coded": [second],
    }


@pytest.mark.parametrize("touches", [False, True])
def test_a_gpu_that_is_held_and_never_touched_is_mentioned(lab, rig, touches):
    gpus = rig(1)
    job = lab.detach("--", "sh", "-c", "echo $$; sleep 8")
    gpus[0].processes = [(lab.first_line(job), "C", 300)] * touches
    gpus[0].processes.append((1, "C+G", 300))  # a browser
    gpus.publish()
    assert ("never seen on its GPU" in lab.ferry("attach", job).stderr) != touches


@pytest.mark.skipif(not sees_drivers_pids(), reason="in a container no job is stopped")
def test_a_job_seen_outside_its_lease_is_stopped_and_told_why(lab, rig):
    gpus = rig(2)
    job = lab.detach("--gpu-ids", "1", "--retries", "2", *HOLD)
    gpus[0].processes = [(lab.first_line(job), "C", 300)]
    gpus.publish()
    done = lab.ferry("wait", job, status=None)
    assert done.returncode and "GPU 0, which is outside its lease" in done.stderr
    assert lab.json("show", job)["attempt"] == 1


@pytest.mark.heavy
def test_a_process_id_from_another_namespace_stops_no_job(lab, rig):
    gpus = rig(2, isolation=":")
    job = lab.detach("--gpu-ids", "1", "--", "sh", "-c", "echo $$; sleep 300")
    gpus[0].processes = [(lab.first_line(job), "C", 300)]  # the host's process of that number
    gpus[1].load_percent = 77
    gpus.publish()
    eventually(lambda: (lab.json("show", job)["usage"] or {}).get("gpu_percent"))  # it has looked
    assert lab.json("show", job)["state"] == "running"
