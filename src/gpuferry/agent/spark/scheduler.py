"""Spark, to the agent on the edge host."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuferry.agent import sightings
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.naming import host_name
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.schedulers import Scheduler
from gpuferry.agent.sharing.custody import HostCustody
from gpuferry.agent.spark import driver
from gpuferry.agent.spark.supervisor import DrivingSupervisor
from gpuferry.agent.steward import Steward
from gpuferry.agent.wakeup import Wakeup

# Only these, since others can hold passwords.
_BEARS_ON_PLANNING = re.compile(
    r"^[ \t]*(spark\.(?:dynamicAllocation\.enabled|executor\.cores|\w+\.resource\.gpu\.\w+))"
    r"[ \t]*[=: \t][ \t]*(\S+)",
    re.MULTILINE,
)


class Spark(Scheduler):
    def __init__(self, root: Root, launcher: Launcher) -> None:
        super().__init__(root, launcher)
        self.custody = _SparkCustody(root, launcher)

    @staticmethod
    def steward(job: Job, wakeup: Wakeup) -> Steward:
        return DrivingSupervisor(job, wakeup)

    def on_facts(self, _: Channel) -> Json:
        program = driver.find_spark_submit()
        return sightings.facts_with(self._root, program=program, defaults=_defaults(program))

    def on_node(self, _: Channel, job: str) -> list[str]:
        """For a session that runs the stage itself."""
        return driver.node_arguments(Job(self._root, job), driver.OF_A_SESSION)


class _SparkCustody(HostCustody):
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
