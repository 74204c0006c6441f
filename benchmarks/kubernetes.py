"""From Enter to a job's first line on an idle cluster: ferry, and a bare pod of the same image."""

import random
import statistics
import subprocess
import time

from benchmarks.figures import Figure
from gpuferry.backends.kubernetes.manifests import STOCK_IMAGE
from tests.bed import kubernetes

ROUNDS = 4

_SCRIPT = "import time; print('first line', flush=True); time.sleep(2)"


def measure(lab):
    lab.write("train.py", _SCRIPT)
    ferry = [*lab.command, "run", "--gpus=0", "train.py"]
    with kubernetes.running(lab.folder / "cluster") as cluster, cluster.namespace_for(lab) as k8s:
        k8s.log_in("admin")  # since the Role does not grant bare pods
        bare = f"kubectl run -n {k8s.name} bare --image={STOCK_IMAGE} --restart=Never --attach --rm"
        bare = [*bare.split(), "--", "python3", "-c", _SCRIPT]
        for storage in ("no volume", "a volume"):
            if storage == "a volume":
                k8s.add_volume()
            times = {"bare pod": [], "with its holder up": [], "starting its holder": []}
            for _ in range(ROUNDS):
                for name, command in zip(times, (bare, ferry, ferry), strict=True):
                    if name == "starting its holder":
                        lab.ferry("clean")
                    elif name == "with its holder up" and not times[name]:
                        lab.ferry(*ferry[1:])
                    times[name].append(_time_to_first_line(lab, command))
            peer_s = statistics.mean(times.pop("bare pod"))
            for (name, seconds), target in zip(times.items(), (2, None), strict=True):
                mean_s = statistics.mean(seconds)
                detail = f"{mean_s:.2f} s; bare pod {peer_s:.2f} s ({mean_s / peer_s:.2f}x)"
                what = f"after a bare pod: {storage}, {name}"
                yield Figure(what, mean_s - peer_s, "s", detail, at_most=target)


def _time_to_first_line(lab, command):
    time.sleep(2 + random.random())  # the last pod goes, and the kubelet looks once a second
    began = time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=lab.project,
        env=lab.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as client:
        assert client.stdout.readline() == b"first line\n", command
        took_s = time.perf_counter() - began
        client.stdout.read()
    return took_s
