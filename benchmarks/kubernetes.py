"""From Enter to a job's first line on an idle cluster: ferry, and a bare pod of the same image."""

import random
import shutil
import statistics
import time

from benchmarks.figures import Figure
from gpuferry.backends.kubernetes.manifests import STOCK_IMAGE
from tests.bed import kubernetes

ROUNDS = 7


def measure(lab):
    lab.write("train.py", "print('first line')")
    with kubernetes.running(lab.folder / "cluster") as cluster, cluster.namespace_for(lab) as k8s:
        for storage in ("the holder's own volume", "a shared volume"):
            if storage == "a shared volume":
                k8s.add_volume()
            bare, cold, warm = [], [], []
            for _ in range(ROUNDS):
                lab.ferry("clean")
                bare.append(_time_bare_pod(k8s))
                cold.append(_time_ferry(lab))
                warm.append(_time_ferry(lab))
            peer_s = statistics.mean(bare)
            for holder, seconds in (("running", warm), ("to be started", cold)):
                mean_s = statistics.mean(seconds)
                detail = f"{mean_s:.2f} s; bare pod {peer_s:.2f} s ({mean_s / peer_s:.2f}x)"
                what = f"after a bare pod: {storage}, the holder {holder}"
                yield Figure(what, mean_s - peer_s, "s", detail, at_most=2)


def _time_bare_pod(k8s):
    """Its line is read from the node's own log file, which no client could beat."""
    began = _settle()
    script = ("--", "python3", "-c", "print('first line')")
    k8s.kubectl("run", "bare", f"--image={STOCK_IMAGE}", "--restart=Never", *script)
    logs = k8s.cluster.folder / "log" / "pods"
    while not any("first line" in log.read_text() for log in logs.glob("*_bare_*/*/*.log")):
        time.sleep(0.005)
    took_s = time.perf_counter() - began
    k8s.kubectl("delete", "pod", "bare")
    for folder in logs.glob("*_bare_*"):
        shutil.rmtree(folder, ignore_errors=True)
    return took_s


def _time_ferry(lab):
    began = _settle()
    client = lab.start("run", "--gpus=0", "train.py")
    assert client.stdout.readline() == b"first line\n"
    took_s = time.perf_counter() - began
    client.communicate()
    return took_s


def _settle():
    time.sleep(3 + random.random())  # the last pod goes, and the kubelet looks once a second
    return time.perf_counter()
