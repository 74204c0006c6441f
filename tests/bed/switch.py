"""A network with no way out: a bridge, and a namespace for each machine that is plugged in."""

import os
import subprocess

from tests.bed import needs


class Switch:
    def __init__(self, env):
        needs.root()
        self.addresses = {}
        self._ip = needs.program("ip", "iproute2")
        self._env = {**env, "PATH": os.environ["PATH"]}
        self._holders = {}
        self._make("switch")
        self.ip("switch", "link add bridge0 type bridge", "link set bridge0 up")

    def plug_in(self, name):
        self.addresses[name] = f"10.78.0.{len(self.addresses) + 1}"
        pid = self._make(name)
        cable = f"link add to-{name} type veth peer name eth0 netns {pid}"
        self.ip("switch", cable, f"link set to-{name} master bridge0 up")
        self.ip(name, f"addr add {self.addresses[name]}/24 dev eth0", "link set eth0 up")
        return self.enter(name)

    def unplug(self, name):
        self.ip("switch", f"link set to-{name} nomaster")

    def replug(self, name):
        self.ip("switch", f"link set to-{name} master bridge0")

    def ip(self, name, *commands):
        batch = [*self.enter(name), self._ip, "-batch", "-"]
        subprocess.run(batch, input="\n".join([*commands, ""]), text=True, check=True)

    def run(self, name, *command, **how):
        return subprocess.run([*self.enter(name), *command], capture_output=True, text=True, **how)

    def close(self):
        for holder in self._holders.values():
            with holder:
                holder.kill()

    def enter(self, name):
        """The words that run a command on its network."""
        return ["nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net"]

    def _make(self, name):
        command = ["unshare", "--net", "sh", "-c", "echo; exec tail -f /dev/null"]
        self._holders[name] = subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE)
        self._holders[name].stdout.readline()
        self.ip(name, "link set lo up")
        return self._holders[name].pid
