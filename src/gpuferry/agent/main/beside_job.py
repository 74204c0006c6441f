"""Agents that run beside a job, in a pod or a Slurm allocation, for keys and connections."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Callable, NoReturn

from gpuferry.agent.main import roles
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.protocol import Channel

if TYPE_CHECKING:
    from gpuferry.agent.schedulers.kubernetes.pod_server import Answer


def serve_in_allocation(root: str) -> NoReturn:
    """Answer the login node's agent on stdin and stdout."""
    from gpuferry.agent.main.server import serve
    from gpuferry.agent.schedulers.slurm.inside_agent import MARKER

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which is meant for the job's own steps
    os.write(1, MARKER)
    serve(root, is_beside_job=True)


def run_pod(root_path: str, bundle: str, job_id: str, first_index: str) -> NoReturn:
    """Be process 1 of a job's pod, and answer the holder's calls meanwhile."""
    from gpuferry.agent.schedulers.kubernetes import pod

    root = Root(Path(root_path))

    def new_answerer(spawner: Spawner, flush: Callable[[], None]) -> Answer:
        from gpuferry.agent.main.server import Operations

        class InPod(Operations):
            def on_flush(self, _: Channel) -> None:
                flush()

        return InPod(root, spawner, is_beside_job=True).answer

    def fork_server() -> Spawner:
        return roles.fork_server(root, survives_logout=True)

    pod.occupy(root, bundle, job_id, first_index, fork_server, new_answerer)
