"""What a client has seen of a job's objects."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from gpuferry.agent import records
from gpuferry.agent.jobs import Job, Outcome
from gpuferry.agent.kubernetes import ticket
from gpuferry.agent.records import Json


class Sight(NamedTuple):
    is_gone: bool = False  # there is no Job
    is_finished: bool = False  # Kubernetes will start no more pods
    waiting: str | None = None  # why one is not running yet
    obstacle: Outcome | None = None  # why none ever will
    endings: Mapping[str, Outcome] = {}  # of the pods that were cut short, the oldest first
    stopped: Sequence[str] = ()  # the pods in which nothing runs any more

    @classmethod
    def from_json(cls, record: Json) -> Sight:
        sight = records.from_json(cls, record)
        return sight._replace(
            obstacle=sight.obstacle and records.from_json(Outcome, record["obstacle"]),
            endings={p: records.from_json(Outcome, e) for p, e in record["endings"].items()},
        )

    @classmethod
    def last_of(cls, group: Job) -> Sight:
        record = records.read(ticket.folder_of(group) / "sight.json")
        return cls.from_json(record) if record else cls()

    def save(self, group: Job) -> Sight:
        """With the endings that were seen before, since a deleted pod is soon gone."""
        earlier = self.last_of(group)
        merged = self._replace(endings={**earlier.endings, **self.endings})
        if merged != earlier:
            records.write(ticket.folder_of(group) / "sight.json", records.to_json(merged))
        return merged
