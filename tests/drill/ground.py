"""Where the drill takes place: a laptop, an ssh host and a Slurm cluster, each on a small disk."""

import shutil
import threading
from pathlib import Path

from tests.bed.disks import SmallDisk
from tests.bed.lab import Lab

TARGETS = ("gpu6", "slurm:login")
USERS = 6  # terminals at work at once, each in a project of its own


class Ground:
    def __init__(self, folder, stack):
        self.lab = lab = Lab(folder)
        homes = {name: folder / name / "home" for name in ("gpu6", "login")}
        self.disks = {
            name: stack.enter_context(SmallDisk(path, megabytes))
            for name, path, megabytes in (
                ("laptop", lab.home, 256),
                *((name, home, 96) for name, home in homes.items()),
            )
        }
        stack.callback(lab.close)
        (lab.home / "ferry").mkdir()
        self.witness = folder / "witness"
        self.witness.mkdir()
        self.ledger = homes["gpu6"] / "ledger"  # as where /var/tmp and the homes share a disk
        link = {"round_trip_s": 0.01}
        gpu6 = lab.host("gpu6", gpus=lab.gpus(2), relay=link, env={"FERRY_LEDGER": self.ledger})
        self.cluster = lab.cluster(host={"relay": link})
        self.hosts = {"gpu6": gpu6, "login": self.cluster.login}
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
