"""A laptop with a project on it, and the hosts that it can reach."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.bed import agent_copy, preloaded
from tests.bed.gpus import StandInGpus
from tests.bed.index import Index
from tests.bed.relay import Relay
from tests.bed.slurm import Cluster
from tests.bed.sshd import PASSED_ON, Host, make_key, proxy_through
from tests.bed.switch import Switch
from tests.bed.waiting import eventually, is_running

_MARK = "FERRY_TEST_LAB"
_FERRY = [str(Path(sys.executable).with_name("ferry"))]


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.project = folder / "project"
        self.home = folder / "laptop"
        self.runs = self.project / "ferry-runs"
        self.ssh_config = folder / "ssh_config"
        self.command = _FERRY
        self.sockets = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))  # short, as they must be
        self.index = Index(folder / "index")
        for path in (self.project, self.home / "ferry"):
            path.mkdir(parents=True)
        (self.project / "ferry.toml").touch()
        self.ssh_config.touch()
        self._on_every_machine = {_MARK: str(folder), "UV_DEFAULT_INDEX": self.index.url}
        self.env = {
            **self._on_every_machine,
            "PATH": os.environ["PATH"],
            "XDG_RUNTIME_DIR": str(self.sockets),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "HOME": str(self.home),
            "FERRY_HOME": str(self.home / "ferry"),
            "FERRY_LEDGER": str(folder / "ledger"),
            "FERRY_SSH": f"ssh -F {self.ssh_config}",
        }
        # For a client, or a host, that is to use the real index.
        self.online = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        self.online["UV_DEFAULT_INDEX"] = os.environ.get("UV_DEFAULT_INDEX", "")
        self._hosts, self._relays, self._clients, self._clusters = [], [], [], []
        self._key = self.switch = None
        self.on_laptop = []
        self._has_agents, self._lacking_uv = False, []

    def shorten_waits(self, *more):
        """`more` are NAME=SECONDS, and count for the hosts that start afterwards."""
        for variables in (self.env, self._on_every_machine):
            variables["FERRY_TEST_WAITS"] = ",".join(["retry-pause=0.1", "gpu-poll=0.5", *more])

    def skip_first_contact(self):
        """The laptop, and each host that gets a home of its own, has the agent already."""
        self._has_agents = True
        agent_copy.leave_in(self.home / ".gpuferry")

    def host(self, name="gpu6", *, gpus=None, relay=None, ssh="", env=(), **options):
        """Start a host. `relay` holds the settings of a `Relay` to put in front of it."""
        self._key = self._key or make_key(self.folder / "id")
        env = {**self._on_every_machine, **(gpus.env if gpus else {}), **dict(env)}
        env = {name: value for name, value in env.items() if value}
        host = Host(self.folder / name, self._key, env=env, **options)
        if self._has_agents and not options.get("home"):
            agent_copy.leave_in(host.root)
            self._lacking_uv.append(host.root)
        if gpus and (gpus.folder / "nvidia-smi").exists():
            (host.bin / "nvidia-smi").symlink_to(gpus.folder / "nvidia-smi")
        self._hosts.append(host.start())
        host.relay = None if relay is None else Relay(host.port, **relay)
        self._relays += filter(None, [host.relay])
        with open(self.folder / "known_hosts", "a") as known:
            known.write(f"{name} {Path(f'{host.key}.pub').read_text()}")
        with open(self.ssh_config, "a") as config:
            config.write(
                f"""Host {name}
                {ssh}
                HostName 127.0.0.1
                Port {(host.relay or host).port}
                HostKeyAlias {name}
                IdentityFile {self._key}
                IdentitiesOnly yes
                KexAlgorithms curve25519-sha256
                UserKnownHostsFile {self.folder}/known_hosts
                StrictHostKeyChecking yes
                UpdateHostKeys no
                """
            )
        return host

    def machines(self, *names, gpus=0, home=None, isolation=":", **options):
        """Start hosts with a network namespace each, on one switch, as the default target."""
        self.switch = self.switch or Switch(self._on_every_machine)
        hosts = []
        for name in names:
            enter = self.switch.plug_in(name)
            way = proxy_through(enter)
            if (relay := options.get("relay")) is not None:
                options["relay"] = {**relay, "network": enter[1].partition("=")[2]}
                way = ""
            own = StandInGpus(self.folder / f"gpus-{name}", gpus) if gpus else None
            settings = {
                "ssh": way,
                "isolation": f"mount -t sysfs sysfs /sys; {isolation}",  # with its own interfaces
                **options,
            }
            hosts.append(self.host(name, gpus=own, home=home, enter=enter, **settings))
        self.configure(f'default = "{",".join(self.switch.addresses)}"')
        return hosts

    def plug_in_laptop(self):
        """Give the client a namespace on the `machines`' switch. Its ssh stays outside."""
        self.switch = self.switch or Switch(self._on_every_machine)
        self.env["FERRY_SSH"] = f"nsenter --net=/proc/{os.getpid()}/ns/net {self.env['FERRY_SSH']}"
        self.on_laptop = self.switch.plug_in("laptop")
        self.command = [*self.on_laptop, *self.command]

    def python(self, *arguments, python=sys.executable, start=False, env=(), **how):
        """Run a program that uses the Python API."""
        earlier, self.command = self.command, [*self.on_laptop, python]
        try:
            env = {"PYTHONUNBUFFERED": "1", **dict(env)}
            return (self.start if start else self.ferry)(*arguments, env=env, **how)
        finally:
            self.command = earlier

    def cluster(self, *, host=(), **options):
        """Start a cluster, with `login` as its login node and `slurm:login` the default target."""
        cluster = Cluster(self.folder / "slurm", self.sockets, self._on_every_machine, **options)
        self._clusters.append(cluster)
        cluster.login = self.host("login", **dict(host))
        for program in cluster.bin.iterdir():
            (cluster.login.bin / program.name).symlink_to(program)
        self.configure('default = "slurm:login"')
        return cluster

    @property
    def slurm(self):
        return next(iter(self._clusters), None)

    def gpus(self, number, readers=("smi",)):
        return StandInGpus(self.folder / "gpus", number, readers)

    def write(self, path, content=""):
        file = self.project / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
        return file

    def configure(self, text):
        (self.home / "ferry" / "config.toml").write_text(textwrap.dedent(text))

    def gate(self, name="gate"):
        """A file outside the project for a job to wait for, and Python text that waits for it."""
        path = self.folder / name
        return (
            path,
            f"while not __import__('os').path.exists('{path}'): __import__('time').sleep(.02)",
        )

    def start(self, *arguments, cwd=None, env=(), stdin=subprocess.DEVNULL, prefix=()):
        self._seed_uv()
        client = subprocess.Popen(
            [*prefix, *self.command, *arguments],
            cwd=cwd or self.project,
            env={**self.env, **dict(env)},
            bufsize=0,  # `communicate` would miss what an earlier `readline` had buffered
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        return self.adopt(client)

    def adopt(self, process):
        """It is ended with the lab."""
        self._clients.append(process)
        return process

    def ferry(self, *arguments, status=0, input=None, **how):
        if self._has_agents and self.command == _FERRY and input is None and set(how) <= {"cwd"}:
            self._seed_uv()
            cwd = how.get("cwd") or self.project
            code, *streams = preloaded.run([*_FERRY, *arguments], cwd, self.env)
        else:
            stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
            client = self.start(*arguments, stdin=stdin, **how)
            streams, code = client.communicate(input), client.wait()
        texts = [stream.decode(errors="surrogateescape") for stream in streams]
        assert status in (None, code), f"exit {code}\n{''.join(texts)}"
        return subprocess.CompletedProcess(arguments, code, *texts)

    def _seed_uv(self):
        """Once a test has packages, its hosts have uv already."""
        while self._lacking_uv and any(self.index.folder.iterdir()):
            agent_copy.leave_uv_in(self._lacking_uv.pop())

    def terminal(self, *arguments):
        import pexpect

        program, *words = [*self.command, *arguments]
        return pexpect.spawn(
            program, words, cwd=self.project, env=self.env, timeout=40, encoding="utf-8"
        )

    def detach(self, *arguments, **how):
        job = self.ferry("run", "-d", *arguments, **how).stdout
        assert re.fullmatch(r"[a-z0-9]{8}\n", job)
        return job.strip()

    def json(self, command, *arguments, **how):
        return json.loads(self.ferry(command, "--json", *arguments, **how).stdout)

    def outputs(self, job="latest"):
        """The names at the top of a job's folder in `ferry-runs`, without its record."""
        return sorted(set(os.listdir(self.runs / job)) - {".ferry"})

    def until(self, job, state):
        return eventually(lambda: (shown := self.json("show", job))["state"] == state and shown)

    def first_line(self, job, timeout_s=40):
        log = eventually(
            lambda: "\n" in (text := self.ferry("logs", job).stdout) and text, timeout_s
        )
        return log.partition("\n")[0]

    def last_errors(self):
        """The name and the end of each of the newest stderr logs on this lab's machines."""
        logs = [log for log in self.folder.glob("**/attempts/*/stderr") if log.stat().st_size]
        return [
            (str(log.relative_to(self.folder)), log.read_text(errors="replace")[-2000:])
            for log in sorted(logs, key=os.path.getmtime)[-4:]
        ]

    def processes(self):
        """The names of all that this lab has started, by process id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"{_MARK}={self.folder}".encode() in (folder / "environ").read_bytes().split(
                    b"\0"
                ):
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def task_processes(self, task=None):
        """The ids of those that a job has started, or its task such as `worker:1`."""
        role, _, index = (task or "").partition(":")
        marks = [f"\0FERRY_ROLE={role}", f"\0FERRY_INDEX={index}"]
        found = []
        for pid in self.processes():
            with suppress(OSError):
                variables = Path(f"/proc/{pid}/environ").read_text(errors="replace")
                found += [pid] * all(mark in variables for mark in marks)
        return found

    def pid_of(self, process):
        """The id that a process has here, which ferry has recorded inside a host's namespaces."""
        for pid in self.processes():
            with suppress(OSError):
                status = Path(f"/proc/{pid}/status").read_text()
                if re.search(rf"NSpid:.*\t{process.pid}\n", status):
                    asking = ["nsenter", f"--uts=/proc/{pid}/ns/uts", "hostname"]
                    host = subprocess.run(asking, capture_output=True, text=True).stdout.strip()
                    if process.machine.startswith(f"{host}/"):
                        return pid
        raise LookupError(process)

    def kill_task(self, task, number=signal.SIGKILL):
        for pid in eventually(lambda: self.task_processes(task)):
            os.kill(pid, number)

    def hang_up(self):
        """Close the shared ssh connections, which would otherwise linger."""
        for socket in self.sockets.glob("*/*"):
            if socket.is_socket():
                command = ["ssh", "-F", "none", "-S", socket, "-O", "exit", "anywhere"]
                subprocess.run(command, capture_output=True)

    def kill(self, *names):
        """Stopped first, so that none of them reacts to the death of another."""
        victims = {pid: name for pid, name in self.processes().items() if name in names}
        assert set(victims.values()) == set(names)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in victims:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        eventually(lambda: not any(map(is_running, victims)))

    def shut_down(self):
        self.hang_up()
        for host in self._hosts:
            host.stop()
        for cluster in self._clusters:
            cluster.close()
        while found := self.processes():
            for pid in found:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def close(self):
        self.shut_down()
        for relay in self._relays:
            relay.close()
        for client in self._clients:
            with client:
                client.kill()
        if self.switch:
            self.switch.close()
        shutil.rmtree(self.sockets)
