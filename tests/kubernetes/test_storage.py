"""What becomes of outputs when the holder goes, with ferry's own claim and without one."""

import json
import os
import re
import shutil
import signal
import time

from tests.bed.kubernetes import DEFAULT_CLASS, ON_KUBERNETES
from tests.bed.waiting import eventually

pytestmark = ON_KUBERNETES

COUNTS = "open('count', 'a').write('x'); print('score 7')"


def test_pods_deliver_to_a_replacement_holder_with_no_client_near(lab, k8s):
    k8s.show_gpus(4)
    lab.write(
        "job.py",
        """
        import os, sys, time
        print("up")
        while sys.argv[1] == "running" and not os.path.exists("/tmp/go"): time.sleep(.02)
        open("model", "w").write(sys.argv[1])
        print("done")
        """,
    )
    jobs = {"ended": lab.detach("--gpus=0", "job.py", "ended")}
    jobs.update({how: lab.detach("--gpus=4", "job.py", how) for how in ("running", "queued")})
    lab.until(jobs["ended"], "succeeded"), lab.first_line(jobs["running"])
    [pod], [holder] = k8s.running(jobs["running"]), k8s.holders()

    k8s.evict(holder)
    eventually(lambda: holder not in str(k8s.objects()))
    k8s.kubectl("exec", pod, "--", "touch", "/tmp/go")
    eventually(lambda: k8s.pods(jobs["queued"], "Succeeded"), 90)

    for how, job in jobs.items():
        lab.ferry("wait", job)
        assert (lab.runs / job / "model").read_text() == how
        assert lab.ferry("logs", job).stdout == "up\ndone\n"


def test_a_command_whose_first_contact_meets_an_eviction_waits_for_the_next_holder(lab, k8s):
    job = lab.detach("--gpus=0", "--", "echo", "done")
    lab.until(job, "succeeded")
    [holder], began = k8s.holders(), lab.folder / "began"
    real = shutil.which("kubectl", path=lab.env["PATH"])
    slow_once = lab.write(
        "bin/kubectl",
        f"""\
        #!/bin/sh
        case "$*" in *" exec "*) [ -e {began} ] ||
            exec {real} $1 $2 exec {holder} -- sh -c 'echo up; sleep 600' > {began};;
        esac
        exec {real} "$@"
        """,
    )
    slow_once.chmod(0o755)
    client = lab.start("attach", job, env={"PATH": f"{slow_once.parent}:{lab.env['PATH']}"})
    eventually(lambda: began.exists() and began.read_text())
    k8s.evict(holder)
    stdout, stderr = client.communicate()
    assert (client.returncode, stdout) == (0, b"done\n"), stderr


def test_a_command_replaces_a_deleted_holder_and_its_silent_pod_is_not_given_up(lab, k8s):
    lab.write(
        "job.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").close(), sys.exit(143)))
        print("up")
        time.sleep(600)
        """,
    )
    client = lab.start("run", "--gpus=0", "--name=victim", "job.py")
    assert client.stdout.readline() == b"up\n"
    job = lab.json("show", "victim")["id"]
    client.send_signal(signal.SIGSTOP)  # the holder then ends while its logs are being followed
    k8s.kubectl("delete", "jobs", "--selector=!gpuferry/job", "--cascade=foreground")
    client.kill()
    [heartbeat] = k8s.cluster.folder.glob(f"volumes/*/ada/jobs/{job}/0/pods/0/1")
    os.utime(heartbeat, (0, 0))  # as after a long absence
    [process] = k8s.signal_pods(job, signal.SIGSTOP)  # the client is to reach the new holder first

    assert lab.json("show", job)["state"] == "running"
    os.kill(process, signal.SIGCONT)
    lab.ferry("cancel", job)
    lab.ferry("wait", job, status=143)
    assert (lab.runs / job / "saved").exists()
    lab.ferry("clean")
    assert k8s.objects() == []
    eventually(lambda: not heartbeat.exists() and not k8s.get("pvc"))


def test_an_idle_holder_leaves_its_claim_for_the_next_one(lab, k8s):
    k8s.configure(hold="10s", volume_size="2G")
    lab.write("job.py", COUNTS)
    job = lab.detach("--gpus=0", "job.py")
    eventually(lambda: not k8s.get("jobs", "--selector=!gpuferry/job"), 60)
    lab.ferry("run", "--dry-run", "--gpus=0", "job.py")
    assert not k8s.holders()
    [claim] = k8s.get("pvc")
    assert claim["spec"]["resources"]["requests"] == {"storage": "2Gi"}
    assert "nobody has fetched" in lab.ferry("clean").stderr
    assert lab.ferry("logs", job).stdout == "score 7\n"
    lab.ferry("resume", job)
    assert (lab.runs / "latest/count").read_text() == "xx"
    k8s.kubectl("delete", "pvc", "--all", "--wait=false")
    assert "has been deleted" in lab.ferry("run", "--gpus=0", "job.py", status=125).stderr


def test_a_scratch_holder_ends_only_when_outputs_and_logs_have_been_fetched(lab, k8s):
    k8s.configure(hold="10s", volume=False)
    lab.write("job.py", COUNTS)
    job = lab.detach("--gpus=0", "job.py")
    lab.until(job, "succeeded")
    assert not k8s.get("pvc,services")

    def is_needed():
        ask = "import gpuferry.agent.schedulers.kubernetes.retention as r"
        ask += "; print(r.is_holder_needed('../..'))"
        return k8s.in_holder(f'cd /ferry/ada/agents/* && python3 -c "{ask}"') == "True\n"

    time.sleep(22)  # past `hold`, which the holder checks every 5 seconds
    assert lab.ferry("logs", job).stdout == "score 7\n" and is_needed()
    lab.ferry("pull", job)
    assert not is_needed()
    lab.write("job.py", "print('score 8')")
    printer = lab.detach("--gpus=0", "job.py")
    lab.until(printer, "succeeded")
    assert is_needed()
    lab.ferry("logs", printer)
    eventually(lambda: not k8s.objects(), 60)


def test_a_job_is_refused_where_no_volume_can_be_claimed(lab, k8s):
    lab.write("job.py")

    def refusal():
        said = lab.ferry("run", "--gpus=0", "job.py", status=125).stderr
        assert "`volume = false`" in said and k8s.objects() == []
        return said

    k8s.configure(volume=False)  # which leaves a holder like those of earlier releases
    lab.ferry("run", "--gpus=0", "job.py")
    k8s.configure(volume=None)
    said = lab.ferry("run", "--gpus=0", "job.py", status=125).stderr
    assert re.search("without a volume.*\n.*ferry clean --on k8s.*`volume = false`", said)
    lab.ferry("clean", "--on", "k8s")

    k8s.configure(storage_class="misspelt")
    assert '"misspelt" not found' in refusal()
    k8s.configure(storage_class=None)
    k8s.kubectl("annotate", "storageclass/disks", f"{DEFAULT_CLASS}-")
    try:
        assert "no default StorageClass" in refusal()
    finally:
        k8s.kubectl("annotate", "storageclass/disks", f"{DEFAULT_CLASS}=true")
    k8s.kubectl("create", "quota", "small", "--hard=requests.storage=5Gi")
    eventually(lambda: k8s.get("quota")[0]["status"])
    assert re.search("exceeded quota: small.*\n.*`volume-size`", refusal())
    k8s.configure(volume_size="5G")
    for kind in ("services", "persistentvolumeclaims"):
        rules = [rule for rule in k8s.get("roles")[0]["rules"] if rule["resources"] != [kind]]
        k8s.kubectl("patch", "role/ferry", "--type=merge", "-p", json.dumps({"rules": rules}))
        assert re.search(f'cannot \\w+ resource "{kind}"', refusal())
        eventually(lambda: not k8s.get("pvc"))
    k8s.configure(volume=False)
    lab.ferry("run", "--gpus=0", "job.py")
    assert "the holder" in lab.ferry("clean", "--dry-run").stdout
    assert "the holder" in lab.ferry("clean").stdout
    eventually(lambda: k8s.objects() == [])  # Kubernetes removes a deleted Job's pod in its time


def test_a_launch_that_meets_a_holder_being_cleaned_away_starts_another(lab, k8s):
    lab.ferry("run", "--gpus=0", "--", "true")
    k8s.in_holder("touch /dev/shm/ferry-retired")  # as a `clean` does before it deletes
    [holder] = k8s.holders()
    client = lab.start("run", "--gpus=0", "--", "echo", "ran")
    assert b"waiting for `ferry clean`" in client.stderr.readline()
    assert not k8s.get("jobs", "--selector=gpuferry/job")
    k8s.kubectl("delete", "pvc,services,jobs", "--all", "--wait=false")
    assert client.communicate()[0] == b"ran\n" and k8s.holders() not in ([], [holder])


def test_the_hint_for_a_volume_that_belongs_to_root_leads_to_a_job(lab, k8s):
    volume = k8s.add_volume()
    k8s.patch(securityContext={"runAsUser": 1000})
    refused = lab.ferry("run", "--gpus=0", "--", "true", status=125)
    assert "Permission denied" in refused.stderr and "made writable" in refused.stderr

    volume.chmod(0o1777)

    assert lab.ferry("run", "--gpus=0", "--", "echo", "ran").stdout == "ran\n"
