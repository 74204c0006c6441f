"""The agent's half of a backend that has a scheduler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuferry.agent.custody import Custody
    from gpuferry.agent.jobs import Job
    from gpuferry.agent.launcher import Launcher
    from gpuferry.agent.protocol import Channel
    from gpuferry.agent.records import Json
    from gpuferry.agent.root import Root
    from gpuferry.agent.steward import Steward
    from gpuferry.agent.wakeup import Wakeup


class Scheduler(ABC):
    """Each `on_NAME` method is the call SCHEDULER.NAME."""

    custody: Custody

    def __init__(self, root: Root, launcher: Launcher) -> None:
        self._root = root

    @staticmethod
    @abstractmethod
    def steward(job: Job, wakeup: Wakeup) -> Steward:
        """What a guard runs for one of its jobs."""

    @abstractmethod
    def on_facts(self, _: Channel) -> Json | None:
        """What its jobs are planned from; None while the scheduler does not answer."""


def named(name: str) -> type[Scheduler]:
    kind: type[Scheduler] = getattr(import_module(f"gpuferry.agent.{name}.scheduler"), name.title())
    return kind
