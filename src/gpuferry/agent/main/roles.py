"""Starts the agent's long-lived processes: job runners, the host's dispatcher, and pods."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import NoReturn, Sequence

from gpuferry.agent.run import runner
from gpuferry.agent.run.spawning import DISPATCHER, DirectSpawner, ForkServer
from gpuferry.agent.run.watchdog import run_watchdog
from gpuferry.agent.schedulers.base import scheduler_named
from gpuferry.agent.store.jobs import Job, NodeTask
from gpuferry.agent.store.root import Root


def supervise(root: Root, job_id: str) -> None:
    """Run the job, or for DISPATCHER the host's queue, until this process is no longer needed."""
    spawner = DirectSpawner(root, supervise)
    if job_id == DISPATCHER:
        from gpuferry.agent.schedulers.host.dispatcher import dispatch

        dispatch(root, spawner)
    elif isinstance(job := Job.open(root, job_id), NodeTask):
        from gpuferry.agent.distributed.node.task_supervisor import supervise_task

        supervise_task(root, job_id)
    else:
        scheduler = scheduler_named(job.plan.scheduler)(root, spawner)
        runner.serve(job, lambda wakeup: scheduler.runner(job, wakeup))


def watch_over(root: str, job_id: str) -> NoReturn:
    """Be the job's watchdog, in a new interpreter."""
    run_watchdog(Root(Path(root)), lambda: supervise(Root(Path(root)), job_id))


def run_pod(root_path: str, bundle: str, job_id: str, first_index: str) -> NoReturn:
    """Be process 1 of a job's pod."""
    from gpuferry.agent.schedulers.kubernetes import pod

    root = Root(Path(root_path))
    pod.occupy(root, bundle, job_id, first_index, lambda: fork_server(root, survives_logout=True))


def run_trigger(root_path: str, bundle: str, job_id: str, release: str, *job_names: str) -> None:
    """Be process 1 of the pod that starts a pipeline's step."""
    from gpuferry.agent.schedulers.kubernetes import trigger

    trigger.run(Root(Path(root_path)), bundle, job_id, release, list(job_names))


def fork_server(
    root: Root, *, to_close: Sequence[int] = (), survives_logout: bool = False
) -> ForkServer:
    """Start a fork server for any kind of job. The caller must not have threads yet."""
    return ForkServer(
        root, supervise, preload=preload, to_close=to_close, survives_logout=survives_logout
    )


def preload() -> None:
    """Import what most supervisors need, so that forks of this process start quickly."""
    import_module("ctypes")
    import_module("gpuferry.agent.env.building")
    import_module("gpuferry.agent.run.supervisor")
    import_module("gpuferry.agent.schedulers.host.allocation")
