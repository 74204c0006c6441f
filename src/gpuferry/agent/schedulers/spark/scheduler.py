"""Spark, to the agent on the edge host."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuferry.agent.distributed import supervisor
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.base import Scheduler
from gpuferry.agent.schedulers.host.controller import HostJobController
from gpuferry.agent.schedulers.spark import driver
from gpuferry.agent.schedulers.spark.driver import Driver
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import processes
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json
from gpuferry.core.system.wakeup import Wakeup

# Only these, since others can hold passwords.
_BEARS_ON_PLANNING = re.compile(
    r"^[ \t]*(spark\.(?:dynamicAllocation\.enabled|executor\.cores|\w+\.resource\.gpu\.\w+))"
    r"[ \t]*[=: \t][ \t]*(\S+)",
    re.MULTILINE,
)


class Spark(Scheduler):
    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = _SparkCustody(root, spawner)

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        return DrivingSupervisor(job, wakeup)

    def on_facts(self, _: Channel) -> Json:
        program = driver.find_spark_submit()
        return node_facts.facts_with(self._root, program=program, defaults=_defaults(program))

    def on_node(self, _: Channel, job: str) -> list[str]:
        """For a session that runs the stage itself."""
        return driver.node_arguments(Job.open(self._root, job), driver.OF_A_SESSION)


class _SparkCustody(HostJobController):
    def details(self, job: Job) -> Json:
        return {"hosts": [], "login": host_name()}

    def is_elsewhere(self) -> bool:
        return True

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        raise FerryError(f"job {job.id} runs in Spark's executors, which cannot be entered")


def _defaults(program: str | None) -> dict[str, str]:
    home = os.environ.get("SPARK_HOME") or (program and str(Path(program).resolve().parents[1]))
    folder = os.environ.get("SPARK_CONF_DIR") or f"{home}/conf"
    with suppress(OSError):
        text = Path(folder, "spark-defaults.conf").read_text(errors="replace")
        return dict(_BEARS_ON_PLANNING.findall(text))
    return {}


class DrivingSupervisor(Supervisor):
    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        super().__init__(job, wakeup)
        self._driver = None if job.plan.engine_request.is_in_session else Driver(job)
        self._has_lost_a_node = False

    def _take_gpus(self) -> None:
        """Spark gives them to the nodes. One executor's end is that of the whole stage."""
        if self._driver and (self._has_lost_a_node or not self._driver.is_alive()):
            self._dismiss_nodes()
            supervisor.forget_nodes(self._job)
            self._driver.start()
        self._update(state=State.QUEUED, reason="it waits for Spark's executors")
        self._note("waiting for Spark's executors")
        supervisor.await_nodes(self._job, self._pause_while_driven)

    def _pause_while_driven(self, seconds: float) -> None:
        self._pause(seconds)
        processes.reap_children()
        if self._driver and not self._driver.is_alive():
            raise self._driver.failure()
        if not (self._driver or self._job.accepted_by.is_alive):
            raise FerryError("the Spark session that was to start it has ended")

    def _retries_here(self, outcome: Outcome) -> bool:
        self._has_lost_a_node = bool(outcome.lost_node)
        return self._deserves_retry(outcome) and bool(self._driver or not outcome.lost_node)

    def _dismiss_nodes(self) -> None:
        super()._dismiss_nodes()
        if self._driver:
            with self._job.task.supervisor.beating():
                self._driver.stop()

    def _gpu_variables(self) -> dict[str, str]:
        return {}

    def _new_watch(self, streams: Streams | None) -> Watch:
        return Watch(self._job, self._attempt, self._wakeup, None, streams)
