"""Pods that cannot start, or are taken away."""

import os
import re
import signal

import pytest

from tests.bed import needs
from tests.bed.kubernetes import ON_KUBERNETES, WITHOUT_PYTHON
from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, notes, said
from tests.frameworks.projects import add_job

pytestmark = ON_KUBERNETES

SAVES_ON_TERM = """
import os, signal, sys, time
def save(*_):
    time.sleep(2)
    open("saved", "w").close()
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
if os.environ["FERRY_ATTEMPT"] == "2": sys.exit(not os.path.exists("saved"))
print("up")
time.sleep(600)
"""


def start_twin(k8s, job):
    """As Kubernetes does when it has given up on a node that still works."""
    [pod] = k8s.get("pods", f"--selector=gpuferry/job={job}")
    index = {key: value for key, value in pod["metadata"]["labels"].items() if "index" in key}
    twin = {"name": "twin", "labels": index, "annotations": pod["metadata"]["annotations"]}
    k8s.create({**pod, "metadata": twin, "status": {}})


def test_each_trouble_reads_as_what_it_is(lab, k8s):
    lab.write("job.py", SAVES_ON_TERM)
    lab.write("greedy.py", "held = [bytearray(b'x') * 10**7 for _ in range(100)]")

    def complaint(*words, status=125):
        return lab.ferry("run", *words, status=status).stderr

    k8s.patch(nodeSelecter={})
    assert 'patch.yaml: unknown field "nodeSelecter"' in complaint("job.py", status=2).replace(
        "spec.template.spec.", ""
    )
    k8s.configure(patch=None, volume="misspelt")
    assert "the namespace has no volume claim misspelt" in complaint("job.py")
    k8s.configure(volume=None)
    assert "cannot pull the image Not/A/Name" in complaint("--image=Not/A/Name", "job.py")
    assert k8s.objects() == []  # the holder had that image too
    assert "0 of the job's 1 GPUs" in complaint("job.py")
    lacking = complaint("--gpus=0", f"--image={WITHOUT_PYTHON}", "job.py")
    assert "it has no Python 3.8 or newer" in lacking
    starved = complaint("--gpus=0", "--memory=200M", "greedy.py", status=137)
    assert re.search(r"more memory than .*\n.*more --memory", starved)

    job = lab.detach("--gpus=0", "--image=absent:1", "job.py")
    assert "cannot pull the image absent:1" in eventually(lambda: lab.json("show", job)["reason"])
    lab.ferry("cancel", job)

    client = lab.start("run", "--gpus=0", "--name=victim", "job.py")
    assert client.stdout.readline() == b"up\n"
    k8s.evict(*k8s.running(lab.json("show", "victim")["id"]))
    assert b"was evicted, as when its node is drained" in client.communicate()[1]
    assert client.returncode == 143 and (lab.runs / "latest/saved").exists()

    k8s.kubectl("create", "quota", "few", "--hard=requests.nvidia.com/gpu=2")
    eventually(lambda: [gpu["state"] for gpu in lab.json("gpus")] == ["free"] * 2)
    assert "forbids its pod: exceeded quota" in complaint("--gpus=3", "job.py")
    k8s.kubectl("label", "namespace", k8s.name, "pod-security.kubernetes.io/enforce=restricted")
    assert "forbids its pod: violates PodSecurity" in complaint("--gpus=0", "job.py")
    k8s.kubectl("create", "quota", "none", "--hard=count/jobs.batch=1")
    assert "forbids it: " in complaint("--gpus=0", "job.py")
    eventually(lambda: all("holder" in name for name in k8s.objects()))


def test_grace_bounds_a_cancel_and_an_eviction_and_what_was_saved_arrives(lab, k8s):
    lab.write(
        "job.py",
        """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open("saved", "w").close()))
        print("up")
        time.sleep(25)
        open("outlived its grace", "w").close()
        """,
    )
    for is_evicted in (False, True):
        job = lab.detach("--gpus=0", "--grace=4s", "job.py")
        lab.first_line(job)
        k8s.evict(*k8s.running(job)) if is_evicted else lab.ferry("cancel", job)
        lab.ferry("wait", job, status=128 + signal.SIGKILL)
        assert [path.name for path in (lab.runs / "latest").glob("[!.]*")] == ["saved"]
    shown = lab.ferry("run", "--dry-run", "--gpus=0", "--grace=10m", "job.py").stdout
    assert "terminationGracePeriodSeconds: 720" in shown
    k8s.patch(terminationGracePeriodSeconds=30)
    done = lab.ferry("run", "--dry-run", "--gpus=0", "job.py")
    assert "terminationGracePeriodSeconds, 30, " in done.stdout + done.stderr


@pytest.mark.parametrize("has_volume", [False, True])
def test_a_twin_starts_only_when_the_first_pod_has_saved_and_stopped(lab, k8s, has_volume):
    if has_volume:
        k8s.add_volume()
    lab.write("job.py", SAVES_ON_TERM)
    job = lab.detach("--gpus=0", "--retries=1", "job.py")
    lab.first_line(job)
    start_twin(k8s, job)
    eventually(lambda: k8s.get("pods", "--field-selector=status.phase=Succeeded"))
    done = lab.ferry("wait", job)
    assert lab.json("show", job)["attempt"] == 2, done.stderr


def test_a_pod_that_was_given_up_as_silent_cannot_undo_its_successors_work(lab, k8s):
    lab.write(
        "job.py",
        """
        import os, time
        open("by", "w").write(attempt := os.environ["FERRY_ATTEMPT"])
        print("up")
        while attempt == "1": open("by", "w").write("the first, still"), time.sleep(.1)
        """,
    )
    job = lab.detach("--gpus=0", "--retries=1", "--env=FERRY_NODE_TIMEOUT=4", "job.py")
    lab.first_line(job)
    [first], [process] = k8s.running(job), k8s.signal_pods(job, signal.SIGSTOP)
    start_twin(k8s, job)
    eventually(lambda: k8s.get("pods", "--field-selector=status.phase=Succeeded"))
    os.kill(process, signal.SIGCONT)
    eventually(lambda: first not in k8s.pods(job))
    lab.ferry("wait", job)
    assert (lab.runs / "latest/by").read_text() == "2"


def test_a_holder_that_was_left_unschedulable_blocks_nothing(lab, k8s):
    k8s.patch(schedulingGates=[{"name": "never"}])
    lab.write("job.py")
    client = lab.start("run", "--gpus=0", "job.py")
    assert any(b"waiting for the holder pod" in line for line in client.stderr)
    client.kill()
    k8s.configure(patch=None)
    assert lab.json("ls", "--on=k8s") == []
    lab.ferry("run", "--gpus=0", "job.py")


def test_a_job_outlives_a_scratch_holder_and_only_force_ends_it_then(lab, k8s):
    k8s.configure(volume=False)
    lab.write("job.py", SAVES_ON_TERM)
    job = lab.detach("--gpus=0", "job.py")
    lab.first_line(job)
    k8s.kubectl("delete", "jobs", "--selector=!gpuferry/job", "--cascade=foreground")
    assert lab.json("show", job)["state"] == "lost"
    assert "its pod has the only copy" in lab.ferry("clean").stderr
    [pod] = k8s.running(job)
    eventually(lambda: f"kubectl cp {pod}:/ferry/ada/jobs/" in k8s.kubectl("logs", pod))
    client = lab.start("clean", "--force")
    eventually(lambda: "deletionTimestamp" in k8s.get("pods")[0]["metadata"])
    k8s.signal_pods(job, signal.SIGKILL)  # rather than wait out its grace
    assert client.wait() == 0 and k8s.objects() == []


def test_a_pod_that_dies_without_a_word_leaves_its_last_whole_checkpoint(lab, k8s):
    lab.write(
        "job.py",
        """
        import os, time
        if os.path.exists("checkpoint"):
            exit(print(open("checkpoint").read(), open("log.csv").read()))
        open("checkpoint", "w").write("whole")
        log = open("log.csv", "w", buffering=1)
        print(1, file=log)
        print("saved")
        while not os.path.exists("/tmp/go"): time.sleep(.02)
        print(2, file=log)
        rewritten = open("checkpoint", "w")
        print("ha", end="", file=rewritten, flush=True)
        print("rewriting")
        time.sleep(600)
        """,
    )
    job = lab.detach("--gpus=0", "--retries=1", "job.py")
    lab.first_line(job)
    lab.ferry("pull", job)
    k8s.kubectl("exec", *k8s.running(job), "--", "touch", "/tmp/go")
    eventually(lambda: "rewriting" in lab.ferry("logs", job).stdout)
    lab.ferry("pull", job)
    k8s.signal_pods(job, signal.SIGKILL)
    done = lab.ferry("logs", "-f", job)
    assert done.stdout.endswith("rewriting\nwhole 1\n2\n\n"), done.stderr


def test_a_chief_two_workers_and_a_server_recover_from_deleted_pods(lab, k8s):
    python, (gate, _) = needs.framework("tensorflow"), lab.gate()
    k8s.show_frameworks()
    add_job(lab, "coordinate.py")
    shape = ("--nodes=2", "--ps=1", "--retries=2", "--gpus=0", "--env=TF_CPP_MIN_LOG_LEVEL=2")
    job = lab.detach(f"--python={python}", *shape, "--grace=3s", "coordinate.py", gate)

    def progress_once_both_work(beyond):
        shown = lab.json("show", job)
        assert not shown["ended"], f"{shown['state']}: {shown['reason']}\n{notes(lab, job)}"
        workers = [task for task in shown["tasks"] or () if task["role"] == "worker"]
        assert len(workers) != 1, "it goes on without the pod that Kubernetes replaces"
        rounds = said(lab.ferry("logs", job).stdout).get("chief", [])
        return [total for total, working in rounds if working == [0, 1] and total > beyond]

    heard(lab, job, "chief")
    eventually(lambda: progress_once_both_work(-1), 120)
    tasks = [(task["role"], task["state"]) for task in lab.json("show", job)["tasks"]]
    assert tasks == [(role, "running") for role in ("chief", "worker", "worker", "ps")]
    total = 0
    for index in (1, 0):  # a worker's and the server's, and then the chief's
        k8s.kubectl("delete", "pod", k8s.pods(job)[index], "--wait=false")
        try:
            [total, *_] = eventually(lambda total=total: progress_once_both_work(total), 300)
        except AssertionError:
            print(index, lab.ferry("show", job).stdout, lab.ferry("logs", job).stderr[-6000:])
            raise
    gate.touch()
    lab.ferry("wait", job)
    assert (
        list(lab.runs.glob("latest/saved/ckpt-*.index")) and lab.json("show", job)["attempt"] == 3
    )
    eventually(lambda: all("holder" in name for name in k8s.objects()))


def test_servers_get_pods_of_their_own_and_a_deleted_one_is_named(lab, k8s):
    k8s.show_gpus(1)
    lab.write("job.py", "import time; print('[]'); time.sleep(600)")
    shape = ("--ps=1", "--ps-nodes=1", "--ps-memory=300M", "--launcher=none")
    job = lab.detach(*shape, "job.py")
    heard(lab, job, "ps 0")
    pods = {p["metadata"]["name"]: p for p in k8s.get("pods", f"--selector=gpuferry/job={job}")}
    limits = [pods[name]["spec"]["containers"][0]["resources"]["limits"] for name in sorted(pods)]
    assert limits == [{"nvidia.com/gpu": "1"}, {"memory": "300Mi"}]
    client = lab.start("attach", job)
    client.stdout.readline()
    k8s.kubectl("delete", "pod", max(pods), "--wait=false")
    assert f"its pod {max(pods)} was deleted" in client.communicate()[1].decode()


def test_clean_removes_a_distributed_job_whose_pods_never_started(lab, k8s):
    job = lab.detach("--nodes=2", "--gpus=8", "--launcher=none", "--", "true")
    lab.ferry("cancel", job)
    assert lab.json("clean")["removed"] == [job]
