"""Keeping an evaluator supplied with the chief's checkpoints, wherever it runs."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from gpuferry.agent.distributed.coordinator.task_group import TaskGroup
from gpuferry.agent.distributed.data import mirror
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import State
from gpuferry.core.model.topology import EVALUATOR, TaskId
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError

_SHORTEST_PAUSE_S = 1


class Feed:
    def __init__(self, job: Job, task_group: TaskGroup) -> None:
        self.given_up: TaskId | None = None  # the evaluator, once it has failed for good
        self._job = job
        self._task_group = task_group
        self._sent: Tree = {}
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        if self._task_group.with_role(EVALUATOR):
            self._thread = threads.in_background(self._keep_up)

    def end(self) -> None:
        """Returns once it has the last."""
        self._ended.set()
        if self._thread:
            self._thread.join()

    def _keep_up(self) -> None:
        took_s, is_last = 0.0, False
        while not is_last:
            is_last = self._ended.wait(max(_SHORTEST_PAUSE_S, 3 * took_s))
            began, [seat] = time.monotonic(), self._task_group.with_role(EVALUATOR)
            with suppress(FerryError, OSError):  # the next round makes up for it
                if self._task_group.status(seat).state == State.RUNNING:
                    if (listing := mirror.listing(self._job)) != self._sent:
                        self._task_group.mirror(seat, listing, is_idle=False)
                    self._sent = listing
            took_s = time.monotonic() - began
