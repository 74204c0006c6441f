"""Where the drill takes place: a laptop, two ssh hosts, a Slurm cluster and Kubernetes."""

import shutil
import threading
from pathlib import Path

from tests.bed import kubernetes
from tests.bed.disks import SmallDisk
from tests.bed.gpus import StandInGpus
from tests.bed.lab import Lab

HOST, POOL, SLURM, KUBERNETES = TARGETS = ("gpu6", "gpu6,gpu7", "slurm:login", "k8s")
USERS = 6  # terminals at work at once, each in a project of its own
PACKAGES = ("alpha", "beta", "gamma")


class Ground:
    def __init__(self, folder, stack):
        self.lab = lab = Lab(folder)
        homes = {name: folder / name / "home" for name in ("gpu6", "gpu7", "login")}
        self.disks = {
            name: stack.enter_context(SmallDisk(path, 512, "ext4" if name == "gpu7" else "tmpfs"))
            for name, path in {"laptop": lab.home, **homes}.items()
        }
        cluster = stack.enter_context(kubernetes.running(folder / "kubernetes"))
        stack.callback(lab.close)
        lab.shorten_waits("first-call=30")  # for the nodes of a launch that was cut short
        (lab.home / "ferry").mkdir()
        self.witness = folder / "witness"
        self.witness.mkdir()
        for name in PACKAGES:
            lab.index.add(name, "1.0")
        link, self.hosts, self.ledgers = {"round_trip_s": 0.01}, {}, []
        for name in ("gpu6", "gpu7"):
            self.ledgers.append(homes[name] / "ledger")  # as where /var/tmp shares the homes' disk
            env = {"FERRY_LEDGER": self.ledgers[-1], "DRILL_HOST": name}
            gpus = StandInGpus(folder / f"gpus-{name}", 2)
            self.hosts[name] = lab.host(name, gpus=gpus, relay=link, env=env)
        self.cluster = lab.cluster(host={"relay": link})
        self.hosts["login"] = self.cluster.login
        self.k8s = kubernetes.Namespace(cluster, "drill", lab)
        self.k8s.patch({self.witness: self.witness})
        self.projects = [self._project(number) for number in range(USERS)]
        self._clients, self._lock = set(), threading.Lock()

    def ferry(self, *arguments, cwd=None, timeout_s=240):
        """Returns the exit status, stdout and stderr. One that hangs is killed, and says so."""
        client = self.lab.start(*arguments, cwd=cwd or self.projects[0])
        with self._lock:
            self._clients.add(client)
        hung = threading.Event()
        alarm = threading.Timer(timeout_s, lambda: (hung.set(), client.kill()))
        alarm.start()
        stdout, stderr = (text.decode(errors="replace") for text in client.communicate())
        alarm.cancel()
        with self._lock:
            self._clients.remove(client)
        return client.returncode, stdout, stderr + "\nthe client hung" * hung.is_set()

    def clients(self):
        with self._lock:
            return sorted(self._clients, key=lambda client: client.pid)

    def _project(self, number):
        project = self.lab.home / f"project{number}"
        project.mkdir()
        (project / "ferry.toml").touch()
        (project / "input").write_bytes(bytes(4096))
        shutil.copy(Path(__file__).with_name("job.py"), project)
        return project
