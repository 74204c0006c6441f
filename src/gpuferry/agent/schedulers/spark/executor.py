"""Runs a node of a distributed job inside a task of Spark's barrier stage."""

from __future__ import annotations

import os
import select
from functools import partial
from pathlib import Path

from gpuferry.agent.distributed.data import shards
from gpuferry.agent.distributed.node.runner import make_node, serve_node
from gpuferry.agent.run.watchdog import run_watchdog
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.spark.driver import Driver
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import KILL
from gpuferry.core.system import files, processes, this_agent

_TICK_S = 0.1


def be_node(
    root: str, job_id: str, token: str, number: str, devices: str, staged: str = ""
) -> None:
    if staged:
        os.environ[shards.STAGED] = staged
    this_agent.set_host_name(os.uname().nodename)
    whole = Job.open(Root(Path(root)), job_id)
    files.refresh_nfs_cache(whole.path)
    if not (Driver(whole).has_token(token) and whole.status().is_active):
        return
    node = make_node(whole, int(number))
    node.secrets.save(whole.secrets.variables())
    find_gpus = partial(node_facts.given_gpus, node, devices.split(","))
    watchdog_pid = os.fork() or run_watchdog(node.root, lambda: serve_node(node, find_gpus))
    while watchdog_pid not in processes.reap_children()[0]:
        if select.select([0], [], [], _TICK_S)[0]:  # stdin has closed: Spark has ended its task
            _stop(node)
            os.waitpid(watchdog_pid, 0)
            return


def _stop(node: Job) -> None:
    if (holder := node.task.supervisor.last_holder()) and holder.is_alive:
        node.stop_requests.make(KILL)
        node.wake_runner()
