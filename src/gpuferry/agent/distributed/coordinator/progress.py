"""The coordinator's record of the job's tasks, for clients and for the next attempt."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple, Sequence

from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import records
from gpuferry.core.system.records import Json


class Progress(NamedTuple):
    attempt: int = 0
    is_running: bool = False  # all tasks of `attempt` have started
    reason: str | None = None  # what the job waits for
    started: float | None = None
    tasks: Sequence[Json] = ()  # the chief first; an earlier attempt's, until they are replaced
    culprit: str | None = None  # the task that failed first
    former: Sequence[Json] = ()  # replaced by tasks on other nodes, but with outputs to fetch

    @classmethod
    def of(cls, job: Job) -> Progress:
        return records.from_json(cls, records.read(job.path / "progress.json") or {})

    def with_tasks(self, current: Sequence[Json]) -> Progress:
        names = {(task["role"], task["index"]) for task in current}
        earlier = [task for task in self.tasks if (task["role"], task["index"]) not in names]
        ids = {task["id"] for task in (*current, *earlier)}
        former = [task for task in (*self.former, *self.tasks) if task["id"] not in ids]
        return self._replace(tasks=[*current, *earlier], former=former)

    def save(self, job: Job) -> Progress:
        with suppress(OSError):  # a full disk must not stop the training
            records.write(job.path / "progress.json", self._asdict())
        return self
