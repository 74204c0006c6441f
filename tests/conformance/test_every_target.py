"""What a job can count on wherever it runs."""

import hashlib
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.bed import containers, macos
from tests.bed.containers import IN_APPTAINER
from tests.bed.file_server import FileServer
from tests.bed.inbox import Inbox
from tests.bed.kubernetes import ON_KUBERNETES
from tests.bed.spark import Spark
from tests.bed.waiting import eventually
from tests.distributed.scripts import said, write_job

SECRET = "correct horse 'battery' $staple"
ARGUMENTS = ["", "two words", "$HOME", "$(FERRY_POD)", 'it\'s "q"', "--gpus", "*", "é\n", "\udcff"]


@pytest.fixture(
    params=[
        "local",
        "ssh",
        pytest.param("ssh-sshfs", marks=pytest.mark.heavy),
        pytest.param("ssh-from-macos", marks=pytest.mark.heavy),
        pytest.param("slurm", marks=pytest.mark.heavy),
        pytest.param("ssh-apptainer", marks=IN_APPTAINER),
        pytest.param("slurm-apptainer", marks=IN_APPTAINER),
        pytest.param("kubernetes", marks=ON_KUBERNETES),
        pytest.param("kubernetes-volume", marks=ON_KUBERNETES),
        pytest.param("spark", marks=pytest.mark.heavy),
    ]
)
def target(request, lab):
    """It becomes the default. Gives the options for two workers."""
    (lab.project / "ferry.toml").write_text("gpus = 0")
    if request.param == "local":
        return ["--workers-per-node=2"]
    site, equip = {}, lambda host: host
    if request.param.endswith("apptainer"):
        lab.write("ferry.toml", f'gpus = 0\nimage = "{containers.python_image()}"')
        site, equip = {"env": containers.SITE_VARIABLES}, containers.install_on
    if request.param.endswith("macos"):
        macos.run_client_on(lab)
    if request.param.endswith("sshfs"):
        site = FileServer(lab).as_home()
    if request.param.startswith("ssh"):
        equip(lab.host("a", **site)), equip(lab.host("b", **site))
        lab.configure('default = "a"')
        return ["--on=a,b", "--nodes=2"]
    if request.param.startswith("slurm"):
        equip(lab.cluster(host=site).login)
    elif request.param == "spark":
        Spark(lab)
    elif (namespace := request.getfixturevalue("k8s")) and request.param.endswith("volume"):
        namespace.add_volume()
    return ["--nodes=2"]


@pytest.mark.first_contact
def test_arguments_streams_status_outputs_and_secrets(lab, target, request):
    lab.write("data/input.txt", "read")
    lab.write("old.txt", "old")
    lab.write(".gitignore", "data")
    lab.write(
        "job.py",
        r"""
        import hashlib, json, os, pathlib, sys
        secret = hashlib.sha256(os.environ["TOKEN"].encode()).hexdigest()
        data = open("data/input.txt").read()
        in_apptainer = os.path.exists("/.singularity.d")
        print(json.dumps([sys.argv[1:], secret, os.environ["PLAIN"], data, in_apptainer]))
        os.write(1, b"\xff\x00 no newline")
        print("complaint", file=sys.stderr)
        pathlib.Path("new/deep").mkdir(parents=True)
        pathlib.Path("new/deep/model.bin").write_bytes(bytes(range(256)) * 5000)
        os.symlink("deep/model.bin", "new/best")
        open("old.txt", "a").write("er")
        sys.exit(7)
        """,
    )
    options = ("--secret=TOKEN", "--env=PLAIN=a b", "--data=data")
    done = lab.ferry("run", *options, "job.py", *ARGUMENTS, env={"TOKEN": SECRET}, status=7)
    first, rest = done.stdout.split("\n")
    digest = hashlib.sha256(SECRET.encode()).hexdigest()
    assert json.loads(first) == [ARGUMENTS, digest, "a b", "read", "apptainer" in request.node.name]
    assert rest == "\udcff\0 no newline" and "\ncomplaint\n" in done.stderr
    outputs = lab.runs / "latest"
    assert sorted(os.listdir(outputs)) == [".ferry", "new", "old.txt"]
    assert (outputs / "new/best").read_bytes() == bytes(range(256)) * 5000
    assert (outputs / "old.txt").read_text() == "older"
    shown = lab.json("show", "latest")
    assert (shown["state"], shown["exit_code"]) == ("failed", 7) and shown["hosts"]
    places = [lab.folder]
    if "kubernetes" in request.node.name:  # the pods' disks, and the holder's
        places += request.getfixturevalue("kubernetes").folder.glob("lib/kubelet/pods/*/volumes")
        places.append(request.getfixturevalue("kubernetes").folder / "volumes")
    assert any(is_stored(b"\xff\0 no newline", place) for place in places)
    eventually(lambda: not any(is_stored(b"horse 'battery", place) for place in places))


def test_cancel_lets_the_job_save(lab, target):
    lab.write(
        "job.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").close(), sys.exit(143)))
        print("up")
        time.sleep(600)
        """,
    )
    job = lab.detach("job.py")
    assert lab.first_line(job, 200) == "up"
    assert lab.json("cancel", job)[0]["state"] == "cancelled"
    lab.ferry("wait", job, status=143)
    assert (lab.runs / "latest/saved").exists()


def test_a_retry_follows_a_failure_and_the_time_limit_in_the_same_folder(lab, target):
    lab.write(
        "job.py",
        """
        import os, sys, time
        with open("attempts", "a") as attempts: attempts.write(os.environ["FERRY_ATTEMPT"])
        sys.exit(1) if os.environ["FERRY_ATTEMPT"] == "1" else time.sleep(600)
        """,
    )
    done = lab.ferry("run", "--retries=1", "--time=4s", "job.py", status=124)
    assert (lab.runs / "latest/attempts").read_text() == "12" and "time limit" in done.stderr
    assert lab.json("show", "latest")["state"] == "timeout"


STEP = """
    import os, signal, sys, time
    step, done = sys.argv[1], open("steps").read() if os.path.exists("steps") else ""
    if step == "train" and "--resume" not in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: (open("steps", "a").write("saved "), os._exit(1)))
        print("up")
        time.sleep(600)
    open("steps", "w").write(f"{done}{step} ")
    open("metrics.json", "w").write('{"val_loss": 0.%d}' % len(step))
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "target",
    ["local", "ssh", "slurm", "spark", pytest.param("kubernetes", marks=ON_KUBERNETES)],
    indirect=True,
)
def test_a_pipeline_outlasts_a_preemption_and_the_client_and_tells_of_its_end(lab, target, request):
    lab.write("step.py", STEP)
    k8s = request.getfixturevalue("k8s") if "kubernetes" in request.node.name else None
    way_in = lab.slurm.way_in() if lab.slurm else ()
    if "spark" in request.node.name:
        way_in = lab.switch.enter("edge")
    with k8s.inbox() if k8s else Inbox(lab, way_in) as inbox:
        lab.detach("--name=prepare", "step.py", "prepare")
        resuming = ("--retries=1", "--resume-arg=--resume")
        train = lab.detach("--name=train", "--from=prepare", *resuming, "step.py", "train")
        last = lab.detach("--from=train", f"--notify={inbox.url}", "step.py", "evaluate")
        assert lab.first_line(train, 200) == "up"
        waiting = lab.json("show", last)
        assert (waiting["state"], waiting["after"]) == ("queued", [train])
        assert f"it waits for train ({train})" in lab.ferry("ls").stdout
        lab.hang_up()
        if lab.slurm:
            assert lab.slurm.jobs("%r")[-1] == "Dependency"
            urgent = ("-o/dev/null", "-purgent", "-N2", "--exclusive", "--wrap=true")
            lab.slurm.run("sbatch", *urgent, check=True)
        elif k8s:
            assert not k8s.get("pods", f"--selector=job-name=ferry-{last}")
            k8s.evict(k8s.running(train)[0])
        else:
            lab.kill_task("worker:0", signal.SIGTERM)
        [post] = eventually(lambda: inbox.posts, 200)
    assert "succeeded after" in post["text"] and "val_loss 0.8" in post["text"]
    lab.ferry("wait", last)
    assert (lab.runs / last / "steps").read_text() == "prepare saved train evaluate "
    assert lab.json("show", last)["notification"] == "sent"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "target",
    ["ssh", "slurm", "spark", pytest.param("kubernetes-volume", marks=ON_KUBERNETES)],
    indirect=True,
)
def test_every_worker_of_a_distributed_step_inherits(lab, target):
    lab.write(
        "prepare.py",
        """
        import os, signal, time
        signal.signal(signal.SIGINT, lambda *_: (open("rows", "w").write("12"), os._exit(0)))
        print("up")
        time.sleep(600)
        """,
    )
    write_job(lab, "say(open('rows').read())")
    first = lab.detach(*(["--on=b"] if "--on=a,b" in target else []), "prepare.py")
    step = lab.detach(*target, "--launcher=none", "--from", first, "job.py")
    assert lab.first_line(first, 200) == "up" and lab.json("show", step)["state"] != "running"
    lab.hang_up()
    for pid in eventually(lambda: running("prepare.py", first)):
        os.kill(pid, signal.SIGINT)
    assert said(lab.ferry("attach", step).stdout) == {"worker 0": [["12"]], "worker 1": [["12"]]}
    assert lab.outputs(step) == []


def test_two_workers_find_each_other(lab, target):
    write_job(
        lab,
        """
        import socket, _ferry_private
        host, port = config["cluster"]["worker"][0].split(":")
        if index == 0:
            say(_ferry_private.listener(int(port)).accept()[0].recv(9).decode())
        else:
            while (line := socket.socket()).connect_ex((host, int(port))): time.sleep(.05)
            line.send(b"hello"), say(config["task"])
        open(f"from-{index}", "w").close()
        """,
    )
    done = lab.ferry("run", *target, "--launcher=tf", "job.py")
    assert said(done.stdout) == {
        "worker 0": [["hello"]],
        "worker 1": [[{"type": "worker", "index": 1}]],
    }
    assert (lab.runs / "latest/from-0").exists() and (lab.runs / "latest/worker-1/from-1").exists()


def running(script, job):
    """The ids of the job's processes that run this script, in whatever namespace."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (process / "environ").read_bytes().split(b"\0")
            is_script = (process / "cmdline").read_bytes().endswith(f"{script}\0".encode())
            if is_script and f"FERRY_JOB={job}".encode() in variables:
                found.append(int(process.name))
    return found


def is_stored(word, top):
    paths = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    for path in paths:
        with suppress(OSError):  # a pod's files go with it
            if path.is_file() and word in path.read_bytes():
                return True
    return False
