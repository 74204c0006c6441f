"""The Spark scheduler, on the edge host: a job's nodes are the tasks of one barrier stage."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuferry.agent.distributed import membership
from gpuferry.agent.run.allocation import Allocation, RunningAttempt
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.supervisor import Supervisor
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
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup

# Only the settings that planning needs are read, since others can hold passwords.
_BEARS_ON_PLANNING = re.compile(
    r"^[ \t]*(spark\.(?:dynamicAllocation\.enabled|executor\.cores|\w+\.resource\.gpu\.\w+))"
    r"[ \t]*[=: \t][ \t]*(\S+)",
    re.MULTILINE,
)


class Spark(Scheduler):
    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = _SparkJobController(root, spawner)

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        return Supervisor(job, wakeup, _StageAllocation)

    def on_facts(self, _: Channel) -> Json:
        program = driver.find_spark_submit()
        return node_facts.facts_with(self._root, program=program, defaults=_defaults(program))

    def on_node_command(self, _: Channel, job: str) -> list[str]:
        """Return the arguments that start a node, for a session that runs the stage itself."""
        return driver.node_arguments(Job.open(self._root, job), driver.OF_A_SESSION)


class _SparkJobController(HostJobController):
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


class _StageAllocation(Allocation):
    """The executors of a barrier stage, held from the edge host, where the coordinator runs."""

    def __init__(self, runner: JobRunner) -> None:
        super().__init__(runner)
        self._driver = None if self._job.plan.engine_request.is_in_session else Driver(self._job)
        self._has_lost_a_node = False

    def acquire(self) -> None:
        """Start the stage unless all of it still runs, and wait for its nodes.

        Losing one executor ends the whole stage.
        """
        if self._driver and (self._has_lost_a_node or not self._driver.is_alive()):
            self._end_stage()
            membership.forget_nodes(self._job)
            self._driver.start()
        self._runner.update(state=State.QUEUED, reason="it waits for Spark's executors")
        self._runner.note("waiting for Spark's executors")
        membership.await_nodes(self._job, self._pause_while_driver_lives)

    def judge(self, running: RunningAttempt, outcome: Outcome) -> Outcome:
        self._has_lost_a_node = bool(outcome.lost_node)
        return outcome

    def can_run_again(self, outcome: Outcome) -> bool:
        return bool(self._driver or not outcome.lost_node)

    def release(self, outcome: Outcome) -> Outcome:
        self._end_stage()
        return outcome

    def _pause_while_driver_lives(self, seconds: float) -> None:
        self._runner.pause(seconds)
        processes.reap_children()
        if self._driver and not self._driver.is_alive():
            raise self._driver.failure()
        if not (self._driver or self._job.accepted_by.is_alive):
            raise FerryError("the Spark session that was to start it has ended")

    def _end_stage(self) -> None:
        membership.dismiss_nodes(self._job)
        if self._driver:
            with self._job.task.supervisor.beating():
                self._driver.stop()
