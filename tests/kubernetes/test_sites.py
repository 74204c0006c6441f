"""Namespaces with the rules that managed and university clusters have."""

import json

from tests.bed.kubernetes import ON_KUBERNETES
from tests.bed.waiting import eventually

pytestmark = ON_KUBERNETES


def add(k8s, kind, spec, name="rules"):
    k8s.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})


def set_capacity(k8s, resource, amount):
    change = json.dumps(
        {"status": {"capacity": {resource: amount}, "allocatable": {resource: amount}}}
    )
    k8s.cluster.kubectl("patch", "node/node1", "--subresource=status", "-p", change)


def test_a_restricted_namespace_with_limits_runs_a_job_with_an_environment(lab, k8s):
    k8s.kubectl("label", "namespace", k8s.name, "pod-security.kubernetes.io/enforce=restricted")
    defaults = {"cpu": "1", "memory": "1Gi", "ephemeral-storage": "1Gi"}
    rules = {"default": defaults, "maxLimitRequestRatio": dict.fromkeys(defaults, "1.2")}
    add(k8s, "LimitRange", {"limits": [{"type": "Container", **rules}]})
    # Like a cloud's disk, and unlike a host path, it belongs to root until `fsGroup` applies.
    (disk := lab.folder / "disk").mkdir()
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
    volume = {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"]}
    volume |= {"local": {"path": str(disk)}, "storageClassName": k8s.name}
    volume |= {"nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}}}
    add(k8s, "PersistentVolume", volume, k8s.name)
    k8s.configure(storage_class=k8s.name, queue="team", **{"holder_resources.cpu": None})
    lab.index.add("greeting", "1.0")
    script = """
        import getpass, os, greeting
        print(os.getuid(), getpass.getuser(), os.access(os.path.expanduser("~"), os.W_OK))
        while not os.path.exists("/tmp/go"): __import__("time").sleep(.05)
        open("model", "w")
    """
    client = lab.start("run", "--gpus=0", "--with=greeting", lab.write("job.py", script))

    assert client.stdout.readline() == b"1000 ferry True\n", client.stderr.read()

    [pod] = k8s.get("pods", "--selector=gpuferry/job")
    assert pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "5Gi"
    assert {job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for job in k8s.get("jobs")} == {
        "team"
    }
    k8s.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/go")
    assert client.wait() == 0 and lab.outputs() == ["model"]


def test_a_job_waits_for_a_pool_of_mig_instances_that_is_scaled_to_zero(lab, k8s):
    k8s.log_in("admin")  # who may list the nodes
    k8s.show_gpus(1)
    k8s.configure(gpu_resource=(resource := "nvidia.com/mig-1g.10gb"))
    lab.write("job.py", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    launch = lab.ferry("run", "-d", "job.py")
    assert f"no node has {resource} at present" in launch.stderr
    job = launch.stdout.strip()
    eventually(lambda: f"Insufficient {resource}" in (lab.json("show", job)["reason"] or ""))
    set_capacity(k8s, resource, "1")
    try:
        assert lab.ferry("logs", "-f", job).stdout == "0\n"
        assert len(lab.json("gpus")) == 1
    finally:
        set_capacity(k8s, resource, "0")


def test_the_prompt_of_a_credential_plugin_reaches_the_user(lab, k8s):
    token, plugin = lab.home / "token", lab.home / "bin" / "log-in"
    version = "client.authentication.k8s.io/v1"
    credential = {"apiVersion": version, "kind": "ExecCredential"}
    credential["status"] = {"token": k8s.cluster.tokens["ada"]}
    plugin.write_text(
        f"#!/bin/sh\nif [ ! -e {token} ]; then\n"
        f"  printf 'Password: ' >&2; read word; [ $word = sesame ] || exit 1; touch {token}\nfi\n"
        f"echo '{json.dumps(credential)}'\n"
    )
    plugin.chmod(0o755)
    config = k8s.cluster.config_for("ada")
    how = {"apiVersion": version, "command": str(plugin), "interactiveMode": "IfAvailable"}
    config["users"][0]["user"] = {"exec": how}
    (lab.home / "kubeconfig").write_text(json.dumps(config))

    for _ in ("on first contact", "once the token has expired"):
        client = lab.terminal("ls", "--on=k8s")
        client.expect_exact("Password: ")
        client.sendline("sesame")
        client.expect_exact("no jobs to list")
        client.close()
        token.unlink()
