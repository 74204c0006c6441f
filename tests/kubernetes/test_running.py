"""Jobs on a real kubelet, as a user who has only the manual's Role."""

import base64
import json
import re
import urllib.request

import pytest
import yaml

from tests.bed.kubernetes import ON_KUBERNETES
from tests.bed.sshd import free_port
from tests.bed.waiting import eventually

pytestmark = ON_KUBERNETES


def only_the_holder(k8s):
    return all("holder" in name for name in k8s.objects())


def test_a_job_waits_and_runs_with_the_laptop_closed_and_clean_leaves_nothing(lab, k8s):
    gpus = k8s.show_gpus(4)
    first = lab.detach("--gpus=4", "--secret=TOKEN", "--", "sleep", "600", env={"TOKEN": "hush"})
    assert [gpu["uuid"] for gpu in lab.until(first, "running")["gpus"]] == [
        g.uuid for g in gpus.gpus
    ]
    [secret] = k8s.get("secrets")
    assert b"hush" in base64.b64decode(secret["data"]["secrets.json"])
    assert secret["metadata"]["ownerReferences"][0]["name"] == f"ferry-{first}"
    assert "hush" not in json.dumps(k8s.get("jobs,pods"))
    assert k8s.in_holder("grep -rl hush /ferry/*/jobs; :") == ""
    assert [gpu["state"] for gpu in lab.json("gpus")] == ["busy"] * 4

    lab.write("job.py", "import os; open('seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])")
    second, third = lab.detach("job.py"), lab.detach("job.py")
    waiting = eventually(lambda: (shown := lab.json("show", second))["reason"] and shown)
    assert waiting["state"] == "queued"
    assert re.search("unschedulable: .*Insufficient nvidia.com/gpu$", waiting["reason"])
    lab.ferry("cancel", third)
    assert not [name for name in k8s.objects() if third in name]
    k8s.kubectl("delete", f"job/ferry-{first}")
    eventually(lambda: k8s.pods(second, "Succeeded"))  # and no client has been near
    assert "keeping job" in lab.ferry("clean", "--older-than=0s").stderr
    lab.ferry("wait", second)
    assert (lab.runs / "latest/seen").read_text() == "0" and only_the_holder(k8s)
    lab.ferry("clean")
    assert k8s.objects() == [] and lab.json("ls", "--on=k8s") == []


def test_a_sweep_keeps_to_its_width_and_ranks_its_trials(lab, k8s):
    lab.write(
        "job.py",
        """
        import json, sys, time
        json.dump({"loss": int(sys.argv[1])}, open("metrics.json", "w"))
        sys.exit(sys.argv[1] == "2")
        """,
    )
    words = ("--gpus=0", "--grid=n=3,2,1", "--max-parallel=2", "--metric=loss", "job.py", "{n}")
    sweep = lab.ferry("sweep", "-d", *words).stdout.strip()
    assert k8s.get("jobs", "--selector=gpuferry/job")[0]["spec"]["parallelism"] == 2
    lab.ferry("wait", sweep, status=1)
    results = {
        r["parameters"]["n"]: (r["state"], r["metrics"]) for r in lab.json("show", sweep)["results"]
    }
    assert results == {n: ("failed" if n == "2" else "succeeded", {"loss": int(n)}) for n in "123"}
    eventually(lambda: only_the_holder(k8s))


def test_input_a_port_a_shell_and_a_pull_reach_the_running_job(lab, k8s):
    lab.write(
        "job.py",
        """
        import http.server
        open("so-far.txt", "w").write(input("name? "))
        server = http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
        print("serving")
        server.serve_forever()
        """,
    )
    port = free_port()
    client = lab.terminal("run", "--gpus=0", f"--port={port}:8000", "job.py")
    client.expect_exact("name? ")
    client.sendline("ada")
    client.expect_exact("serving")
    lab.ferry("pull", "latest")
    assert (lab.runs / "latest/so-far.txt").read_text() == "ada"
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/so-far.txt").read() == b"ada"
    shell = lab.terminal("shell", "latest")
    shell.sendline("echo $(cat so-far.txt)-$FERRY_ATTEMPT; exit")
    shell.expect_exact("ada-1")
    client.sendintr()
    client.expect_exact("KeyboardInterrupt")
    client.expect_exact("was cancelled")
    for each in (shell, client):
        each.close()


def test_a_volume_keeps_environments_and_outputs_without_any_pod(lab, k8s):
    volume = k8s.add_volume()
    lab.index.add("greeting", "1.0")
    k8s.patch({lab.index.folder: lab.index.folder})
    lab.write("job.py", "import greeting; open('count', 'a').write(greeting.__version__)")
    options = ("--gpus=0", f"--env=UV_DEFAULT_INDEX={lab.index.url}", "--with=greeting")
    assert "building an environment" in lab.ferry("run", *options, "--no-pull", "job.py").stderr
    lab.ferry("clean", "--older-than=1d")
    eventually(lambda: k8s.objects() == [])  # a pod goes a moment after its job
    assert list(volume.glob("ada/jobs/*/0/*/work/**/project/count"))
    assert "building" not in lab.ferry("resume", "latest").stderr
    lab.ferry("pull", "latest")
    assert (lab.runs / "latest/count").read_text() == "1.01.0"


def test_a_job_is_found_after_its_contexts_default_namespace_has_changed(lab, k8s):
    def default_to(namespace):
        (lab.home / "kubeconfig").write_text(json.dumps(k8s.cluster.config_for("ada", namespace)))

    lab.write("job.py", "print('here')")
    default_to(k8s.name)
    job = lab.detach("--on=k8s:bed", "--gpus=0", "job.py")
    default_to("kube-public")
    assert lab.ferry("logs", "-f", job).stdout == "here\n"
    assert "kube-public" in lab.ferry("ls", "--on=k8s:bed", status=125).stderr


def test_a_probe_learns_the_driver_and_a_pod_without_an_index_gets_its_packages(lab, k8s):
    k8s.show_gpus(1)
    lab.write("train.py", "import tensorflow")
    for is_first in (True, False):
        done = lab.ferry("env", "--json", "train.py")
        assert ("learning, once" in done.stderr) == is_first
        assert json.loads(done.stdout)["cuda"].startswith("12.")
    (lab.project / "train.py").unlink()
    lab.index.add("greeting", "1.0")
    lab.write("job.py", "import greeting; print(greeting.__version__)")
    assert lab.ferry("run", "--with=greeting", "job.py").stdout == "1.0\n"
    assert lab.json("top")["unreachable"] == {}


def test_doctor_examines_a_pod(lab, k8s):
    k8s.show_gpus(1)
    findings = {f["check"]: f for f in lab.json("doctor", "--python=python3", status=1)}
    assert (
        findings["driver"]["detail"] == "550.54.14, with 1 GPU"
        and "ferry-" in findings["node"]["detail"]
    )
    assert findings["framework"]["status"] == "fail"  # since the image has none


def test_a_dry_run_shows_the_job_that_would_be_created_and_creates_nothing(lab, k8s):
    k8s.log_in("admin")
    k8s.configure(tolerations=["dedicated=ml:NoSchedule"], queue="team")
    k8s.patch(runtimeClassName="nvidia", container={"resources": {"limits": {"rdma/hca": "1"}}})
    lab.write("job.py")
    words = (
        "--gpus=a100:2",
        "--gpu-memory=40G",
        "--memory=8G",
        "--cpus=4",
        "--image=own:1",
        "job.py",
    )
    lab.index.add("tiny", "1.0")
    lab.write("requirements.txt", "tiny")  # resolving them must not create a holder
    job = yaml.safe_load(lab.ferry("run", "--dry-run", *words).stdout.partition("\n\n")[2])
    k8s.kubectl("create", "-f-", "--dry-run=server", given=job)
    pod = job["spec"]["template"]["spec"]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert (pod["runtimeClassName"], pod["containers"][0]["image"]) == ("nvidia", "own:1")
    limits = {"nvidia.com/gpu": "2", "cpu": "4", "memory": "8192Mi", "rdma/hca": "1"}
    assert pod["containers"][0]["resources"]["limits"] == limits
    assert [t["key"] for t in pod["tolerations"]] == ["dedicated", "nvidia.com/gpu"]
    assert '["NVIDIA-A100-PCIE-40GB"]' in json.dumps(pod["affinity"]) and k8s.objects() == []
    absent = lab.ferry("run", "--dry-run", "--gpus=H100:1", "job.py").stderr
    assert "is H100 at present" in absent and "there are NVIDIA-A100" in absent
    assert {(g["host"], g["memory_total_mib"]) for g in lab.json("gpus")} == {("node1", 40960)}


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["--on=k8s:elsewhere/x"], 2, "no context elsewhere\n  try: one of bed, cloud:a/b"),
        (["--on=k8s:cloud:a/b/kube-system"], 125, 'forbids it: .*"ada" cannot get .*kube-system'),
        (["--partition=gpu"], 125, "--partition is for Slurm, not Kubernetes"),
        (["--cache=downloads"], 125, "--cache cannot be honoured: .*\n.*`volume`"),
        (["--nodes=1..2", "--ps=1", "--dry-run"], 125, "--nodes cannot be a range"),
    ],
)
def test_refusals(lab, k8s, words, status, complaint):
    lab.write("job.py")
    assert re.search(complaint, lab.ferry("run", *words, "job.py", status=status).stderr)
    assert k8s.objects() == []


def test_a_rewrite_with_the_same_size_and_time_reaches_the_holder(lab, k8s):
    lab.write(
        "job.py",
        """
        import os, pathlib, sys, time
        def save(text):
            pathlib.Path("model").write_text(text)
            os.utime("model", (1e9, 1e9))
        save("early")
        print("saved")
        while not os.path.exists("/tmp/go"): time.sleep(.02)
        save("final")
        """,
    )
    job = lab.detach("--gpus=0", "job.py")
    lab.first_line(job)
    lab.ferry("pull", job)
    k8s.kubectl("exec", *k8s.running(job), "--", "touch", "/tmp/go")
    lab.until(job, "succeeded")
    assert k8s.in_holder(f"find /ferry/ada/jobs/{job} -name model | xargs cat") == "final"
