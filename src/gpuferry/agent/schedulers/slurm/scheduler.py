"""The Slurm scheduler, as the agent on a login node offers it."""

from __future__ import annotations

import threading

from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.base import Scheduler
from gpuferry.agent.schedulers.slurm.commands import LOGIN_NODE_HINT, Unreachable
from gpuferry.agent.schedulers.slurm.controller import SlurmJobController
from gpuferry.agent.schedulers.slurm.site import gpu_overview
from gpuferry.agent.schedulers.slurm.staging import Stager
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup


class Slurm(Scheduler):
    controller: SlurmJobController

    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = SlurmJobController(root, spawner)
        self._asking = threading.Lock()

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        return Stager(job, wakeup)

    def on_facts(self, _: Channel) -> Json | None:
        try:
            with self._asking:
                cluster = records.to_json(self.controller.site.describe())
        except Unreachable as error:
            if "DNS SRV lookup failed" in error.message:  # Slurm's last way to find a cluster
                raise FerryError(
                    f"{host_name()} has no Slurm configuration, so it is not a login node",
                    LOGIN_NODE_HINT,
                ) from None
            return None
        return node_facts.of_cluster(cluster)

    def on_survey(self, _: Channel) -> Json:
        from gpuferry.agent.schedulers.slurm import survey

        cluster = self.controller.site.name()
        found: Json = records.to_json(survey.user_resources(self._root, cluster))
        return found

    def on_verdict(self, _: Channel, options: list[str]) -> Json:
        return self.controller.site.verdict(options)._asdict()

    def on_gpus(self, _: Channel) -> list[Json]:
        return gpu_overview()
