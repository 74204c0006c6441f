"""Lets an evaluator, and any worker that outlives the chief, finish before the job ends."""

from __future__ import annotations

import math
import threading
import time
from contextlib import suppress
from typing import Callable, Sequence

from gpuferry.agent.distributed.coordinator.task_group import TaskGroup
from gpuferry.agent.distributed.data import mirror
from gpuferry.agent.run.stalls import Work
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import State
from gpuferry.core.model.topology import EVALUATOR, TaskId
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.waiting import duration_s

# After so long without work, a task that outlives the chief is taken to wait for ever.
IDLE_S = duration_s("idle", 10)
_LINGERING_S = duration_s("lingering", 600)
_LONGEST_EVALUATION_S = 3600
_SHORTEST_PAUSE_S = 1


class EvaluatorFeed:
    """Keeps copying the chief's checkpoints to the evaluator, wherever that runs."""

    def __init__(self, job: Job, task_group: TaskGroup) -> None:
        self._job = job
        self._task_group = task_group
        self._sent = mirror.Listing({}, {})
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        if self._task_group.with_role(EVALUATOR):
            self._thread = threads.in_background(self._keep_copying)

    def end(self) -> None:
        """Stop copying in the background. From then on, `is_behind` copies what is left."""
        self._ended.set()
        if self._thread:
            self._thread.join()

    def is_behind(self) -> bool:
        """Say whether the evaluator runs, and has yet to get or to open the last checkpoint."""
        for task in self._task_group.with_role(EVALUATOR):
            if self._task_group.status(task).is_active:
                with suppress(FerryError, OSError):
                    self._copy_to(task)
                    return bool(self._task_group.node_of(task).call("is_evaluator_behind"))
                return True
        return False

    def _keep_copying(self) -> None:
        took_s = 0.0
        while not self._ended.wait(max(_SHORTEST_PAUSE_S, 3 * took_s)):
            began, [task] = time.monotonic(), self._task_group.with_role(EVALUATOR)
            with suppress(FerryError, OSError):  # the next round makes up for it
                self._copy_to(task)
            took_s = time.monotonic() - began

    def _copy_to(self, task: TaskId) -> None:
        if self._task_group.status(task).state == State.RUNNING:
            if (listing := mirror.listing(self._job)) != self._sent:
                self._task_group.mirror(task, listing, is_idle=False)
            self._sent = listing


def wait_while_working(
    task_group: TaskGroup,
    tasks: Sequence[TaskId],
    feed: EvaluatorFeed,
    deadline: float,
    pause: Callable[[float, Sequence[TaskId]], None],
    note: Callable[[str], None],
) -> None:
    """Return once the tasks have ended, have nothing left to do, or have taken too long."""
    feed.end()
    began, totals = time.monotonic(), dict.fromkeys(tasks, Work(-math.inf, 0))
    was_behind, patience_ends = False, began + _LINGERING_S
    while remaining := [task for task in tasks if task_group.status(task).is_active]:
        is_behind, before = feed.is_behind(), totals
        totals = {task: task_group.work_done(task) for task in remaining}
        working = {t.role for t in remaining if not totals[t].is_idle_since(before[t], IDLE_S)}
        if EVALUATOR in working:
            patience_ends = min(time.monotonic() + _LINGERING_S, began + _LONGEST_EVALUATION_S)
        has_work = working or is_behind or was_behind
        if not has_work or time.monotonic() > min(patience_ends, deadline):
            note(f"the chief has ended; stopping {task_group.describe_placement(remaining)}")
            if is_behind or EVALUATOR in working:
                note("warning: the last checkpoint may not have been evaluated")
            return
        if is_behind and not was_behind:
            note("waiting for the evaluator to read the last checkpoint")
        was_behind = is_behind
        pause(IDLE_S, remaining)
