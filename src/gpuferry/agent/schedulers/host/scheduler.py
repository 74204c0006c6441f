"""The scheduler of a host that has none of its own: ferry's queue, shared by the host's users."""

from __future__ import annotations

import threading

from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.base import Scheduler
from gpuferry.agent.schedulers.host.controller import HostJobController
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records
from gpuferry.core.system.records import Json
from gpuferry.core.system.wakeup import Wakeup


class Host(Scheduler):
    controller: HostJobController

    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = HostJobController(root, spawner)
        self._facts: Json | None = None
        self._gathering = threading.Lock()

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        if job.plan.is_node:
            from gpuferry.agent.distributed.node.runner import NodeRunner

            return NodeRunner(job, wakeup)
        from gpuferry.agent.run.supervisor import Supervisor
        from gpuferry.agent.schedulers.host.allocation import HostAllocation

        return Supervisor(job, wakeup, lambda runner: HostAllocation(runner, self._spawner))

    def on_facts(self, _: Channel) -> Json:
        with self._gathering:
            self._facts = self._facts or records.to_json(node_facts.gather())
            return self._facts
