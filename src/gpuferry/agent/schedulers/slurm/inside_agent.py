"""Starting an agent inside a running allocation, to carry keys and connections to the job."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuferry.agent.schedulers.slurm import commands
from gpuferry.agent.schedulers.slurm.submission import SlurmJob
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.dispatch import methods_of, serve_stdio
from gpuferry.core.rpc.protocol import Connection
from gpuferry.core.system.errors import LinkLost
from gpuferry.core.system.this_agent import agent_command

MARKER = b"gpuferry-inside\n"  # parts what a site's prologue prints from the frames
# A step that takes nothing from the job's own, and whose streams pass unchanged.
_STEP = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--job-name=ferry"),
    *("--mpi=none", "--cpu-bind=none", "--unbuffered", "--quiet"),
)


def serve(root: str) -> NoReturn:
    """Answer the login node's agent on stdin and stdout, from inside the allocation."""
    from gpuferry.agent.schedulers.attach import AttachCalls

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which is meant for the job's own steps
    os.write(1, MARKER)
    serve_stdio(methods_of(AttachCalls(Root(Path(root)))))
    os._exit(0)


class InsideAgent:
    def __init__(self, root: Root, slurm_job: SlurmJob, node: str, *, sees_gpus: bool) -> None:
        step = [f"--jobid={slurm_job.id}", f"--nodelist={node}", "--chdir=/", *_STEP]
        step += [] if sees_gpus else ["--gres=none"]
        agent = agent_command("inside", str(root.path))
        self._srun = commands.start_step([*step, *agent], slurm_job.cluster)
        assert self._srun.stdin
        self.connection = Connection(self._srun.stdin.fileno())
        threading.Thread(target=self._read, args=[node], daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self.connection.failure is None

    def _read(self, node: str) -> None:
        assert self._srun.stdin and self._srun.stdout
        with self._srun.stdout as output, suppress(ValueError, KeyError):
            if any(line.endswith(MARKER) for line in output):
                self.connection.read_until_closed(output)
        self.connection.fail(LinkLost(f"could not enter the job on {node} with srun"))
        self.connection.close_output(self._srun.stdin.close)
        self._srun.wait()
