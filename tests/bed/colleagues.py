"""Three Unix users who share this machine's stand-in GPUs, each with ferry and a home.

They exist only in a mount namespace. There, whatever leads to ferry and its Python is open to all.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gpuferry
from tests.bed import needs
from tests.bed.lab import Lab

NAMES = {"ann": 60001, "bob": 60002, "cat": 60003}


class Colleagues:
    def __init__(self, lab):
        needs.root()
        self.lab = lab
        self.ledger = self.open_folder("ledger")
        lab.folder.chmod(0o755)
        lines = [f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in NAMES.items()]
        (lab.folder / "passwd").write_text(Path("/etc/passwd").read_text() + "".join(lines))
        needed = [
            lab.folder,
            Path(sys.prefix),
            Path(sys.base_prefix),
            Path(gpuferry.__file__).parent,
        ]
        script = [f"mount --bind {lab.folder}/passwd /etc/passwd", *opening(needed)]
        self._keeper = subprocess.Popen(
            ["unshare", "--mount", "bash", "-ec", "\n".join([*script, "echo; exec sleep 1d"])],
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._keeper:
            self._keeper.kill()

    def open_folder(self, name):
        """Like /var/tmp, in which `fs.protected_regular` applies."""
        folder = self.lab.folder / name
        folder.mkdir()
        folder.chmod(0o1777)
        return folder

    def set_mode_of_fuse(self, mode):
        """Give the namespace a /dev/fuse of its own, which leaves the machine's as it is."""
        own = tempfile.mkdtemp(dir=self.lab.folder)
        script = f"mount -t tmpfs none {own}; mknod -m {mode:o} {own}/fuse c 10 229"
        self.as_root(f"{script}; mount -B {own}/fuse /dev/fuse")

    def as_root(self, script):
        enter = ["nsenter", f"--mount=/proc/{self._keeper.pid}/ns/mnt"]
        subprocess.run([*enter, "sh", "-ec", script], check=True, env=self.lab.env)

    def with_gpus(self, number):
        self.gpus = self.lab.gpus(number)
        return [Colleague(self, name, self._keeper.pid) for name in NAMES]


class Colleague:
    ferry, detach, until = Lab.ferry, Lab.detach, Lab.until
    _has_agents = False

    def __init__(self, host, name, namespace):
        self.uid, self._lab = NAMES[name], host.lab
        home = host.lab.folder / name
        self._project = home / "project"
        for folder in (home, self._project):
            folder.mkdir(0o700)
            os.chown(folder, self.uid, self.uid)
        self._become = ["nsenter", f"--mount=/proc/{namespace}/ns/mnt", "setpriv", "--clear-groups"]
        self._become += [f"--reuid={self.uid}", f"--regid={self.uid}", "env", "-C", self._project]
        self._env = {
            "HOME": str(home),
            "USER": name,
            "FERRY_HOME": str(home / "ferry"),
            "PATH": f"{host.gpus.folder}:/usr/bin:/bin",
        }

    def add_to_path(self, folder):
        self._env["PATH"] += f":{folder}"

    def start(self, *arguments, stdin):
        return self._lab.start(*arguments, env=self._env, stdin=stdin, prefix=self._become)

    def json(self, command, *arguments, or_else=None, **how):
        done = self.ferry(command, "--json", *arguments, **how)
        return or_else if done.returncode else json.loads(done.stdout)

    def shell(self, script):
        subprocess.run([*self._become, "sh", "-c", script], capture_output=True)


def opening(paths):
    """Commands that cover each closed folder on the way with an open one that has only these."""
    closed = {}
    for path in paths:
        if top := next((p for p in reversed(path.parents) if not p.stat().st_mode & 0o001), None):
            closed.setdefault(top, []).append(path)
    for top, inside in closed.items():
        yield f"mount --rbind {top} /mnt; mount -t tmpfs -o mode=755 none {top}"
        for path in inside:
            yield f"mkdir -p {path}; mount --rbind /mnt/{path.relative_to(top)} {path}"
        yield "umount -l /mnt"
