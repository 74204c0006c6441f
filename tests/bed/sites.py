"""Clusters that are set up as real centres describe theirs, each with an ordinary user.

Root is exempt from much of what a site forbids, so ferry runs as `nobody`, on the login node.
"""

import os
import sys
from pathlib import Path

import gpuferry
from tests.bed.colleagues import opening
from tests.bed.lab import Lab

NAME, UID = "nobody", 65534

# The default partition has no GPU, and two others have.
_CPU_BY_DEFAULT = """
    PartitionName=cpu Nodes=n4 Default=YES
    PartitionName=gpu Nodes=n[1-2]
    PartitionName=gputest Nodes=n3
Include {folder}/cpu-node.conf
"""

# As at NERSC: a job names its architecture, and a share of a node has fixed CPUs for each GPU.
NERSC = """
    if not (job.features or ""):find("gpu") or job.partition then
        return refuse("Job request does not match any supported policy.")
    end
    if job.qos == "shared" and job.cpus_per_task ~= 4 * gpus then
        return refuse("The shared queue requires 4 cores per GPU.")
    end
    job.qos, job.partition = nil, "gpu"
"""
# As on Princeton's Della: the site chooses the partition, from the GPUs and the time.
DELLA = """
    if job.partition then
        return refuse("You specified a partition of " .. job.partition .. ". This is not allowed.")
    end
    if job.time_limit == slurm.NO_VAL then return refuse("You must give a time limit.") end
    if gpus > 0 then job.partition = job.time_limit <= 61 and "gputest" or "gpu" end
"""


class Site:
    """`on_login` and `on_nodes` are shell text that runs in those machines' mount namespaces."""

    ferry, json, detach, until = Lab.ferry, Lab.json, Lab.detach, Lab.until
    _has_agents = False

    def __init__(self, lab, *, cpu_by_default=False, on_login=":", on_nodes=":", **options):
        self._lab = lab
        self.home = lab.folder / "user"
        self.config = self.home / "config.toml"
        for folder in (self.home, lab.project):
            folder.mkdir(exist_ok=True)
            os.chown(folder, UID, UID)
        for folder in (lab.folder, lab.sockets):
            folder.chmod(0o755)
        needed = [lab.folder, sys.prefix, sys.base_prefix, Path(gpuferry.__file__).parent]
        opened = "; ".join([":", *opening(map(Path, needed))])
        if cpu_by_default:
            node = "NodeName=n4 NodeAddr=127.0.0.1 Port=7004 CPUs=8 RealMemory=8000 State=DOWN"
            (lab.folder / "cpu-node.conf").write_text(f"{node}\n")
            partitions = _CPU_BY_DEFAULT.format(folder=lab.folder)
            options["settings"] = options.get("settings", "") + partitions
        self.slurm = lab.cluster(isolation=f"{opened}; {on_nodes}", **options)
        script = f'{opened}; {on_login}; cd {lab.project}; exec "$@"'
        self._become = [*self.slurm.way_in(), "unshare", "--mount", "bash", "-ec", script, "login"]
        self._become += ["setpriv", "--clear-groups", f"--reuid={UID}", f"--regid={UID}"]
        self.config.write_text('default = "slurm:local"\n')

    def configure(self, settings):
        self.config.write_text(f'default = "c"\n[targets.c]\non = "slurm:local"\n{settings}\n')

    def start(self, *arguments, stdin):
        home = str(self.home)
        env = {"HOME": home, "FERRY_HOME": home, "USER": NAME, "XDG_RUNTIME_DIR": home}
        env |= {"PATH": "/usr/bin:/bin", "UV_PYTHON_DOWNLOADS": "never"}
        return self._lab.start(*arguments, env=env, stdin=stdin, prefix=self._become)
