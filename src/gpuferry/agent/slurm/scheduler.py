"""Slurm, to the agent on a login node."""

from __future__ import annotations

import threading

from gpuferry.agent import facts, records
from gpuferry.agent.jobs import Job
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.schedulers import Scheduler
from gpuferry.agent.slurm.commands import Unreachable
from gpuferry.agent.slurm.custody import SlurmCustody
from gpuferry.agent.slurm.site import gpu_overview
from gpuferry.agent.slurm.staging import Stager
from gpuferry.agent.steward import Steward
from gpuferry.agent.wakeup import Wakeup


class Slurm(Scheduler):
    custody: SlurmCustody

    def __init__(self, root: Root, launcher: Launcher) -> None:
        super().__init__(root, launcher)
        self.custody = SlurmCustody(root, launcher)
        self._asking = threading.Lock()

    @staticmethod
    def steward(job: Job, wakeup: Wakeup) -> Steward:
        return Stager(job, wakeup)

    def on_facts(self, _: Channel) -> Json | None:
        try:
            with self._asking:
                cluster = records.to_json(self.custody.site.describe())
        except Unreachable:
            return None
        return facts.of_cluster(cluster)

    def on_gpus(self, _: Channel) -> list[Json]:
        return gpu_overview()
