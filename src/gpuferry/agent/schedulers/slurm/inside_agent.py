"""Starts an agent inside a running allocation, to relay keystrokes and connections to the job."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuferry.agent.schedulers.slurm import commands
from gpuferry.agent.schedulers.slurm.submission import SlurmJob
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.dispatch import methods_of, serve_stdio
from gpuferry.core.rpc.protocol import Connection
from gpuferry.core.system import threads
from gpuferry.core.system.errors import LinkLost
from gpuferry.core.system.this_agent import agent_command

MARKER = b"gpuferry-inside\n"  # separates a site's prologue output from the protocol's frames
# Options for a step that takes no resources from the job's steps, and passes its streams unchanged.
_STEP = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--job-name=ferry"),
    *("--mpi=none", "--cpu-bind=none", "--unbuffered", "--quiet"),
)


def serve(root: str) -> NoReturn:
    """Answer the login node's agent on stdin and stdout, from inside the allocation."""
    from gpuferry.agent.schedulers.attach import AttachCalls

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # INT is meant for the job's own steps
    os.write(1, MARKER)
    serve_stdio(methods_of(AttachCalls(Root(Path(root)))))
    os._exit(0)


def connect(root: Root, slurm_job: SlurmJob, node: str, *, sees_gpus: bool) -> Connection:
    """Start an agent on a node of the allocation. The connection fails when that agent ends."""
    step = [f"--jobid={slurm_job.id}", f"--nodelist={node}", "--chdir=/", *_STEP]
    step += [] if sees_gpus else ["--gres=none"]
    srun = commands.start_step([*step, *agent_command("inside", str(root.path))], slurm_job.cluster)
    assert srun.stdin
    connection = Connection(srun.stdin.fileno())

    def read() -> None:
        assert srun.stdin and srun.stdout
        with srun.stdout as output, suppress(ValueError, KeyError):
            if any(line.endswith(MARKER) for line in output):
                connection.read_until_closed(output)
        connection.fail(LinkLost(f"could not enter the job on {node} with srun"))
        connection.close_output(srun.stdin.close)
        srun.wait()

    threads.in_background(read)
    return connection
