"""A real Slurm cluster: a controller and three nodes, on a network of their own with no way out.

Each node has its own name, mounts and processes. The login node is whatever has `bin` on its PATH,
and keeps the machine's network.
"""

import os
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path

from tests.bed import needs
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually

NODES = ("n1", "n2", "n3")
COMMANDS = ("sbatch", "squeue", "sinfo", "scancel", "scontrol", "sacct", "sacctmgr", "srun")
PARTITIONS = """
    PartitionName=gpu Nodes=n[1-2] Default=YES MaxTime=60
    PartitionName=old Nodes=n3 MaxTime=2-0
    PartitionName=urgent Nodes=n[1-2] PriorityTier=2 MaxTime=10
"""


class Cluster:
    """n1 and n2 have two A100s each, and n3 two V100s on an older driver.

    `isolation` is shell text that each node runs in its mount namespace before it starts. It can
    set `enter` to words that go before slurmd's command. `job_submit` is the body of the Lua
    function by which a site judges each `job`. `gres` is what each node has, from its {model}, and
    `features` are by node.
    """

    def __init__(
        self,
        folder,
        sockets,
        env,
        *,
        settings="",
        isolation=":",
        accounting=False,
        job_submit=None,
        gres="gpu:{model}:2",
        features=(),
    ):
        needs.root()
        self.folder = folder
        self.bin = folder / "bin"
        self.calls_log = folder / "calls"
        self.gpus = {node: StandInGpus(folder / f"gpus-{node}", 2) for node in NODES}
        self._isolation = isolation
        self._munge = sockets / "munge"
        self._env = {
            **env,
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        self._daemons = {}
        for gpu in self.gpus["n3"].gpus:
            gpu.name, gpu.capability = "Tesla V100-PCIE-32GB", "7.0"
        self.gpus["n3"].driver = "470.82.01"
        self.gpus["n3"].publish()
        self._make_network()
        settings += _ACCOUNTING.format(munge=self._munge) * accounting
        self._configure(settings, job_submit, gres, dict(features))
        self._start_munge()
        if accounting:
            self._start_accounting()
        self.start_controller()
        for node in NODES:
            self.start_node(node)
        eventually(lambda: set(self.run("sinfo", "-hN", "-nn[1-3]", "-o%t").split()) == {"idle"})

    def run(self, program, *arguments, check=False):
        """As an administrator, and not counted among the `calls`."""
        command = [*self._enter, program, *map(str, arguments)]
        done = subprocess.run(
            command, env=self._env, cwd=self.folder, capture_output=True, text=True, check=check
        )
        return done.stdout

    def way_in(self):
        """Words that run a command on the cluster's network, where Slurm's programs work."""
        return [*self._enter, "env", f"SLURM_CONF={self._env['SLURM_CONF']}"]

    def jobs(self, fields="%T"):
        return self.run("squeue", "-hr", "-t", "all", "-S", "i", "-o", fields).splitlines()

    def never_launched(self):
        """The ids of jobs that count as running, though no node has been told to start them."""
        running = self.run("squeue", "-hr", "-t", "running", "-o", "%A").split()
        logs = "".join(path.read_text() for path in self.folder.glob("n[0-9]*.log"))
        return {job for job in running if job.isdigit() and f"batch job {job} " not in logs}

    def requeue(self, job):
        self.run("scontrol", "update", f"job={job}", "requeue=1")
        self.run("scontrol", "requeue", job)

    def drop_cached_queue(self):
        """Make the next agent ask `squeue`, as it would once the last answer is too old."""
        for answer in self.login.root.glob("slurm/logins/*/queue*.json"):
            answer.unlink()

    def calls(self, program):
        lines = self.calls_log.read_text().splitlines() if self.calls_log.exists() else []
        return [line for line in lines if line.split()[0] == program]

    def wrap(self, program, script='exec $real "$@"'):
        """Put shell text around a command, as sites do."""
        lines = [
            "#!/bin/sh",
            f"export SLURM_CONF={self._env['SLURM_CONF']}",
            f"real={needs.program(program, 'slurm-client')}",
            f'case $(/bin/uname -n) in n[123]) ;; *) real="{shlex.join(self._enter)} $real"; esac',
            f'echo {program} "$@" >>{self.calls_log}',
        ]
        (self.bin / program).write_text("\n".join([*lines, script, ""]))
        (self.bin / program).chmod(0o755)

    def occupy(self, partition="gpu", nodes=2):
        """Take every GPU there, as another user might. Returns the job's number."""
        options = ("--parsable", "-o/dev/null", f"-p{partition}", f"-N{nodes}", "--gres=gpu:2")
        return self.run("sbatch", *options, "-t9", "--wrap=sleep 500", check=True).strip()

    def forget_jobs(self):
        """As the controller does with ended jobs after a while. The database keeps them."""
        if "slurmdbd" in self._daemons:
            eventually(lambda: "RUNNING" not in self.run("sacct", "-X"))
        self.signal_controller(signal.SIGTERM)
        self.start_controller("-c")
        eventually(lambda: "UP" in self.run("scontrol", "ping"))

    def start_controller(self, *options):
        self._start("slurmctld", needs.program("slurmctld"), "-D", *options)
        eventually(lambda: "Running as primary" in self._log("slurmctld"))

    def signal_controller(self, number):
        self._daemons["slurmctld"].send_signal(number)
        if number == signal.SIGTERM:
            self._daemons.pop("slurmctld").wait()

    def start_node(self, node):
        slurmd = f"{needs.program('slurmd')} -D -N {node}"
        script = f"set -e; hostname {node}; {self._isolation}; $enter {slurmd} & wait"
        self._start(node, "unshare", "-mup", "--kill-child", "--mount-proc", "bash", "-c", script)

    def cut_power(self, node):
        self._daemons[node].kill()
        self._daemons.pop(node).wait()

    def close(self):
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()

    def _start(self, name, *command, inside=True):
        with open(self.folder / f"{name}.log", "w") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._enter, *command] if inside else command,
                env=self._env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _log(self, name):
        text = (self.folder / f"{name}.log").read_text()
        assert self._daemons[name].poll() is None, text
        return text

    def _make_network(self):
        # Slurm resolves addresses only where there is one besides 127.0.0.1.
        ip = needs.program("ip", "iproute2")
        script = f"{ip} link set lo up; {ip} addr add 10.77.0.1/32 dev lo; echo up; exec sleep 1d"
        self._start("network", "unshare", "--net", "sh", "-ec", script, inside=False)
        eventually(lambda: "up" in self._log("network"))
        self._enter = ["nsenter", f"--net=/proc/{self._daemons['network'].pid}/ns/net"]

    def _configure(self, settings, job_submit, resources, features):
        folder, nodes, gres = self.folder, [], []
        for name in ("bin", "state", "dev", *(f"spool-{node}" for node in NODES)):
            (folder / name).mkdir(parents=True)
        for port, node in enumerate(NODES, 7001):
            model = "v100" if node == "n3" else "a100"
            for number in (0, 1):  # plain files would leave CUDA_VISIBLE_DEVICES unset
                (folder / "dev" / f"{node}-gpu{number}").symlink_to(os.devnull)
            line = f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs=8 RealMemory=8000"
            line += f" Gres={resources.format(model=model)}" if resources else ""
            nodes.append(line + (f" Features={features[node]}" if node in features else ""))
            kind = f"Type={model}" if "{model}" in resources else ""
            if resources:
                gres.append(f"NodeName={node} Name=gpu {kind} File={folder}/dev/{node}-gpu[0-1]")
            if shards := re.search(r"shard:(\d+)", resources):
                gres.append(f"NodeName={node} Name=shard Count={shards[1]}")
        if names := re.findall(r"(?:^|,)(\w+)", resources):
            settings += f"\nGresTypes={','.join(names)}"
        if job_submit:
            (folder / "job_submit.lua").write_text(_PLUG_IN.format(job_submit))
            settings += "\nJobSubmitPlugins=lua"
        # Only the nodes have a driver.
        (folder / "prolog").write_text(
            f'#!/bin/sh\necho "export PATH={folder}/gpus-$SLURMD_NODENAME:$PATH"\n'
        )
        (folder / "prolog").chmod(0o755)
        limits = "ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"
        if self.run("slurmd", "-V").split()[-1] < "21":
            settings += "\nFirstJobId=0"  # it begins one above this
        elif Path("/sys/fs/cgroup/memory").exists():
            limits += "CgroupPlugin=cgroup/v1\n"
        common = _SETTINGS.format(folder=folder, munge=self._munge, host=_host_name())
        given = {line.split("=")[0].strip() for line in settings.splitlines()}
        lines = [*common.splitlines(), *nodes, *PARTITIONS.splitlines()]
        kept = [line for line in lines if line.split("=")[0].strip() not in given]
        (folder / "slurm.conf").write_text("\n".join([*kept, settings, ""]))
        (folder / "gres.conf").write_text("\n".join([*gres, ""]))
        (folder / "cgroup.conf").write_text(limits)
        (folder / "plugstack.conf").touch()
        for program in COMMANDS:
            self.wrap(program)

    def _start_munge(self):
        key = self.folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munge", needs.program("munged", "munge"), "-Ff", "-S", self._munge, *files)
        eventually(self._munge.exists)

    def _start_accounting(self):
        database = [
            "--no-defaults",
            "--user=root",
            f"--datadir={self.folder}/database",
            "--innodb-flush-method=nosync",
            "--innodb-log-file-size=16M",
        ]
        install = needs.program("mariadb-install-db", "mariadb-server")
        self.run(install, *database, "--skip-test-db", check=True)
        access = ["--bind-address=127.0.0.1", f"--socket={self._munge}.db", "--skip-grant-tables"]
        self._start("mariadb", needs.program("mariadbd", "mariadb-server"), *database, *access)
        eventually(lambda: "ready for connections" in self._log("mariadb"))
        settings = self.folder / "slurmdbd.conf"
        settings.write_text(_DATABASE.format(folder=self.folder, munge=self._munge))
        settings.chmod(0o600)
        self._start("slurmdbd", needs.program("slurmdbd"), "-D")
        eventually(lambda: " started" in self._log("slurmdbd"))
        self.run("sacctmgr", "-i", "add", "cluster", "north")


def _host_name():
    return socket.gethostname().partition(".")[0]


_SETTINGS = """
    ClusterName=north
    SlurmctldHost={host}(127.0.0.1)
    SlurmUser=root
    AuthInfo=socket={munge},cred_expire=5
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/%n.pid
    TaskProlog={folder}/prolog
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    SelectType=select/cons_tres
    SelectTypeParameters=CR_Core_Memory
    SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
    PreemptType=preempt/partition_prio
    PreemptMode=REQUEUE
    DefMemPerCPU=500
    SlurmdParameters=config_overrides
    ReturnToService=0
    KillWait=5
"""
_PLUG_IN = """
    local function refuse(why)
        slurm.log_user(why)
        return slurm.ERROR
    end
    function slurm_job_submit(job, partitions, uid)
        local asked = (job.tres_per_node or "") .. (job.tres_per_job or "")
        local gpus = tonumber(asked:match("gpu.-(%d+)$")) or 0
        {}
        return slurm.SUCCESS
    end
    function slurm_job_modify() return slurm.SUCCESS end
"""
_ACCOUNTING = """
    AccountingStorageType=accounting_storage/slurmdbd
    AccountingStorageHost=127.0.0.1
    AccountingStoragePass={munge}
    AccountingStorageTRES=gres/gpu
"""
_DATABASE = """
    AuthType=auth/munge
    AuthInfo=socket={munge}
    DbdHost=localhost
    SlurmUser=root
    PidFile={folder}/slurmdbd.pid
    StorageType=accounting_storage/mysql
    StorageHost=127.0.0.1
    StorageUser=root
"""
