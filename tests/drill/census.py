"""Which of the lab's processes is what."""

import os
import re
from contextlib import suppress
from pathlib import Path

_BY_NAME = {
    "ferry-agent": "agent",
    "ferry-standby": "standby",
    "ferry-supervise": "supervisor",
    "ferry-dispatch": "dispatcher",
    "ferry-guard": "guard",
    "ferry-keeper": "keeper",
    "ferry-coordinat": "coordinator",
    "ferry": "client",
}


def roles(lab):
    """By process id: ferry's own and the jobs', without the servers."""
    return {pid: role for pid in lab.processes() if (role := role_of(pid))}


def role_of(pid):
    name, variables = _read(pid, "comm").strip(), _read(pid, "environ")
    role, parent = _BY_NAME.get(name), _read(_parent(pid), "comm").strip()
    if not variables:  # it is ending, or starting another program
        return None
    if name == parent == "ferry-keeper" or "\0FERRY_JOB=" in variables:
        return "job"
    if name.startswith("python") and "\0coordinate\0" in _read(pid, "cmdline"):
        return "coordinator"  # which has not named itself yet
    if "\0SLURM_JOB_ID=" in variables:
        return "batch script" if role in (None, "guard") else role
    if name.startswith("python"):
        return "standby" if parent == "ferry-standby" else "agent"
    return role


def jobs_of(process):
    """By the logs that it has open, or its variables. A node or a trial counts as its whole job."""
    jobs = set(re.findall(r"FERRY_ATTEMPT_FOLDER=[^\0]*/jobs/(\w{8})", _read(process, "environ")))
    with suppress(OSError):
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                jobs.update(re.findall(r"/jobs/(\w{8})\w*/\d+/", os.readlink(descriptor)))
    return jobs


def sessions_of(sshd):
    servers = [int(p.name) for p in Path("/proc").glob("[0-9]*") if "sshd" in _read(p.name, "comm")]
    return [pid for pid in servers if sshd in (_parent(pid), _parent(_parent(pid)))]


def _parent(pid):
    return int([*_read(pid, "stat").rpartition(")")[2].split(), 0, 0][1])


def _read(pid, name):
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""
