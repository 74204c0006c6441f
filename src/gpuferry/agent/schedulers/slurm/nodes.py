"""Starts a distributed job's nodes under Slurm, all in one job step.

Each node beyond an elastic job's minimum is a Slurm job of its own.
"""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Callable

from gpuferry.agent.distributed import membership
from gpuferry.agent.distributed.node.runner import make_node, serve_node
from gpuferry.agent.run import watchdog
from gpuferry.agent.schedulers.slurm import commands, node_gpus
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.topology import STEP_FAILURE
from gpuferry.core.system import files, processes, records, this_agent
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import agent_command

# Ferry judges a node's end itself, and the tasks share all that their node was given.
_STEP = (
    *("--ntasks-per-node=1", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--overlap"),
    *("--mpi=none", "--cpu-bind=none", "--job-name=ferry", "--chdir=/", "--input=none"),
)
_OF_THE_FIRST_COMPONENT = ("SLURM_MEM_PER_", "SLURM_CPUS_PER_", "SLURM_GPUS", "SLURM_TRES_PER_")
_STEPS_STARTED = "steps-started"
# A busy or restarting controller fails `srun` now and then.
_TRY_THREE_TIMES = '"$@" || { sleep 1; "$@"; } || { sleep 3; "$@"; } || : >"$0"'


def forget_nodes(job: Job) -> None:
    """Reset the nodes of an earlier allocation, whose folders are used again."""
    _cancel_elastic_jobs(job)
    membership.forget_nodes(job)
    for name in ("nodes.json", _STEPS_STARTED, STEP_FAILURE):
        (job.path / name).unlink(missing_ok=True)


def dismiss_nodes(job: Job) -> None:
    membership.dismiss_nodes(job)
    _cancel_elastic_jobs(job)


def start_nodes(job: Job, note: Callable[[str], None]) -> None:
    """Start the nodes, unless this allocation has done so already."""
    topology, batch = job.plan.topology, job.plan.slurm_request
    if (job.path / _STEPS_STARTED).exists():
        return
    # If the supervisor is killed here, its successor reuses the token and starts the nodes again.
    # That is safe, since a node that is started twice runs only once.
    records.create(job.path / "nodes.json", {"token": os.urandom(8).hex(), "annexes": []})
    token = (records.read(job.path / "nodes.json") or {})["token"]

    def command(first: int) -> list[str]:
        return agent_command("node", str(job.root.path), job.id, token, str(first))

    groups = [(0, topology.nodes), (topology.most_nodes, topology.server_nodes)]
    for group, (first, count) in enumerate(groups if topology.server_nodes else groups[:1]):
        part = [f"--het-group={group}"] if topology.server_nodes else []
        cpus = os.environ.get("SLURM_CPUS_PER_TASK") if group == 0 else None
        if cpus:  # newer releases of Slurm do not pass this setting on to srun
            part.append(f"--cpus-per-task={cpus}")
        step = ["srun", *part, f"--nodes={count}", f"--ntasks={count}", *_STEP, *command(first)]
        _run_step(step, job.path / STEP_FAILURE, is_the_first=group == 0)
    (job.path / _STEPS_STARTED).touch(0o600)
    annexes = []
    for number in range(topology.nodes, topology.most_nodes):
        try:
            wrap = f"--wrap=exec {shlex.join(command(number))}"
            annexes.append(
                commands.submit([*batch.annex, wrap], withheld=job.secrets.variables())[0]
            )
        except FerryError as error:
            note(f"warning: Slurm takes no job for one more node: {error.message}")
            break
        records.write(job.path / "nodes.json", {"token": token, "annexes": annexes})


def _run_step(step: list[str], mark: Path, *, is_the_first: bool) -> None:
    """Start a step. If it keeps failing, `mark` tells the coordinator not to wait for its nodes."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if is_the_first or not name.startswith(_OF_THE_FIRST_COMPONENT) or "_HET_GROUP_" in name
    }
    command = ["sh", "-c", _TRY_THREE_TIMES, str(mark), *step]
    subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)


def _cancel_elastic_jobs(job: Job) -> None:
    """Cancel the extra nodes' Slurm jobs. A node that starts anyway sees that, and exits."""
    if annexes := (records.read(job.path / "nodes.json") or {}).get("annexes"):
        commands.try_run("scancel", *annexes)


def be_node(root: str, job_id: str, token: str, first: str) -> None:
    this_agent.set_host_name(os.environ["SLURMD_NODENAME"])
    whole = Job.open(Root(Path(root)), job_id)
    files.refresh_nfs_cache(whole.path)
    wanted = (records.read(whole.path / "nodes.json") or {}).get("token")
    if token != wanted or not whole.status().is_active:
        return
    processes.set_name("ferry-guard")
    processes.adopt_orphans()  # some sites find a job's processes by their ancestry
    # Outlive Slurm's TERM, since the tasks got it too and may be saving.
    signal.signal(signal.SIGTERM, lambda *_: None)
    number = int(first) + int(os.environ["SLURM_NODEID"])
    watchdog.keep_supervising(whole.root, lambda: _serve(whole, number))


def _serve(whole: Job, number: int) -> None:
    """Make the node's folder and run the node. After an error, as on a full disk, this repeats."""
    node = make_node(whole, number)
    if node.status().is_active and not node.secrets.variables():
        if not (secrets := whole.secrets.variables()):  # the job has ended meanwhile
            return
        node.secrets.save(secrets)

    def find_gpus() -> list[Json]:
        return node_gpus.examine(whole, lambda _: None) if node.plan.gpus.number else []

    serve_node(node, find_gpus)
