"""The checks of `ferry doctor` that run on a host and need no framework."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterator

from gpuferry.agent.queue.ledger import Ledger
from gpuferry.agent.run import logout
from gpuferry.agent.schedulers.node_facts import gather
from gpuferry.agent.store import error_log
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import Finding, HostFacts
from gpuferry.core.model.gpu import DRIVER_TIME_LIMIT_S, remedy_for
from gpuferry.core.system import files
from gpuferry.core.system.quantities import count_of, format_size
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import agent_command, host_name

_ROOM_FOR_A_STACK = 15 * 10**9
_LEAST_ROOM = 10**9
_WEEK_S = 7 * 24 * 3600


def examine(root: Root, facts: HostFacts) -> list[Finding]:
    return [*_machine(root, facts), _ledger(), _logout(), _rdma(), _own_errors(root)]


def print_node_findings(root: str) -> None:
    """Check a node inside an allocation, where the ledger and logouts do not matter."""
    folder, facts = Root(Path(root)), gather()
    facts = facts._replace(gpus=[gpu for gpu in facts.gpus if not gpu.hidden])
    node = f"{host_name()}: {facts.processor}, glibc {facts.glibc}, Python {facts.python}"
    findings = [Finding("node", "ok", node), *_machine(folder, facts), _rdma(), _own_errors(folder)]
    print(json.dumps(findings))


def _machine(root: Root, facts: HostFacts) -> list[Finding]:
    return [_disk(root), _quota(), *_driver(facts), *_device_query(facts), _nvcc()]


def _disk(root: Root) -> Finding:
    free = files.free_bytes(root.path)
    detail = f"{format_size(free)} free in {root.path}"
    if free >= _ROOM_FOR_A_STACK:
        return Finding("disk", "ok", detail)
    fix = "ferry clean, or set `root` to a larger disk: a GPU environment takes up to 8 GB"
    return Finding("disk", "warn" if free >= _LEAST_ROOM else "fail", detail, fix)


def _own_errors(root: Root) -> Finding:
    if not (errors := error_log.recent(root, _WEEK_S)):
        return Finding("ferry's errors", "ok", "none in the last week")
    detail = f"{len(errors)} in the last week; the latest is {errors[-1].splitlines()[-1][:200]}"
    return Finding("ferry's errors", "warn", detail, f"read {root.error_log}")


def _quota() -> Finding:
    if not shutil.which("quota"):
        return Finding("quota", "skipped", "there is no `quota` program")
    rows = [line.split() for line in (_output("quota", "-sw") or "").splitlines()[2:]]
    detail = "; ".join(f"{row[1]} of {row[2]} on {row[0]}" for row in rows if len(row) > 2)
    if "*" in detail:  # `quota` marks an exceeded limit with a star
        return Finding("quota", "fail", detail, "ferry clean, or set `root` to another disk")
    return Finding("quota", "ok", detail or "none")


def _driver(facts: HostFacts) -> Iterator[Finding]:
    if facts.gpu_fault:
        yield Finding("driver", "fail", facts.gpu_fault, remedy_for(facts.gpu_fault))
    elif not facts.gpus:
        yield Finding("driver", "fail", "no NVIDIA GPU", "--gpus 0, if this host is to have none")
    else:
        yield Finding("driver", "ok", f"{facts.driver}, with {count_of(len(facts.gpus), 'GPU')}")
    for gpu in facts.gpus:
        if gpu.fault:
            yield Finding(f"GPU {gpu.id}", "fail", gpu.fault, remedy_for(gpu.fault))


def _device_query(facts: HostFacts) -> Iterator[Finding]:
    if not facts.gpus:
        yield Finding("device query", "skipped", "no usable GPU")
        return
    output = _output("env", "CUDA_DEVICE_ORDER=PCI_BUS_ID", *agent_command("query-devices"))
    answer: Json = json.loads(output) if output else {"fault": "the driver hung or crashed"}
    if not answer.get("devices"):
        fix = "ask an administrator to install the driver's libcuda and load nvidia-uvm"
        yield Finding("device query", "fail", answer.get("fault", "CUDA sees no device"), fix)
    for device in answer.get("devices", ()):
        detail = (
            "{name}: capability {major}.{minor}, {multiprocessors} multiprocessors, "
            "{memory_mib} MiB, {} MHz, memory at {} MHz, ECC {}"
        )
        clocks = (device["clock_khz"] // 1000, device["memory_clock_khz"] // 1000)
        ecc = "on" if device["ecc"] else "off"
        yield Finding("device query", "ok", detail.format(*clocks, ecc, **device))


def _nvcc() -> Finding:
    program = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not program:
        return Finding("nvcc", "skipped", "there is none, and ferry needs none")
    if release := re.search(r"release ([\d.]+)", _output(program, "--version") or ""):
        return Finding("nvcc", "ok", f"{release[1]}, at {program}")
    return Finding("nvcc", "warn", f"{program} does not run", "install the CUDA toolkit again")


def _ledger() -> Finding:
    top = Ledger().top
    fix = f"ask an administrator for `install -d -m 1777 {top}`, as root"
    if not top.exists():
        return Finding("ledger", "warn", f"{top} will belong to whoever uses it first", fix)
    if not os.access(top, os.W_OK):
        return Finding("ledger", "fail", f"you cannot write to {top}", fix)
    if top.stat().st_uid != 0:
        return Finding("ledger", "warn", f"the owner of {top} can delete anyone's lease", fix)
    return Finding("ledger", "ok", str(top))


def _logout() -> Finding:
    if logout.warning():
        fix = "ask an administrator for `loginctl enable-linger` for your account"
        return Finding("logout", "fail", "logind kills your jobs when you log out", fix)
    return Finding("logout", "ok", "detached jobs survive it")


def _rdma() -> Finding:
    states = {
        f"{port.parents[2].name}:{port.parent.name}": port.read_text().split()[-1]
        for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
    }
    detail = ", ".join(f"{port} {state.lower()}" for port, state in states.items())
    if not states:
        return Finding("RDMA", "skipped", "no devices")
    if "ACTIVE" in states.values():
        return Finding("RDMA", "ok", detail)
    return Finding("RDMA", "warn", detail, "check the cables and the subnet manager")


def _output(*command: str) -> str | None:
    """Return a command's output, or None if it hangs.

    A hung command is killed but not waited for, since it may be stuck in the driver.
    """
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        return child.communicate(timeout=DRIVER_TIME_LIMIT_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        child.kill()
        return None
