"""Which nodes get a worker for `--shards`, and which partitions each of them reads."""

from __future__ import annotations

import time
from typing import Callable, NamedTuple, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.distributed.data import shards
from gpuferry.agent.distributed.data.shards import Partition
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import ignite
from gpuferry.core.model.ignite import Cache, View
from gpuferry.core.system import records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of, format_size
from gpuferry.core.system.records import Json

_RECORD = "partitions.json"
_SETTLING_POLL_S = 1


class Share(NamedTuple):
    partitions: Sequence[str] | Sequence[int]  # paths, or Ignite's numbers
    ignite: Json | None = None  # how to reach the node that has them


def share_out(
    job: Job, members: Sequence[NodeClient], pause: Callable[[float], None]
) -> dict[str, Share]:
    """By node, for those that hold any partition."""
    cache = Cache.named_by(job.plan.topology.shards)
    found = _once_settled(job, cache, members, pause) if cache else _of_files(job, members)
    chief = next(member for member in members if member.id in found)
    if not chief.report["sees_chief"]:
        raise FerryError(
            f"{job.plan.host} has the job's checkpoints, but no partitions any more",
            f"ferry resume {job.id}, which takes them to another host",
        )
    return found


def _of_files(job: Job, members: Sequence[NodeClient]) -> dict[str, Share]:
    shape = job.plan.shape
    assert shape
    answers = threads.side_by_side(lambda m: m.call("partitions", pattern=shape.shards), members)
    tops = {member.id: top for member, (top, _) in zip(members, answers)}
    holdings = {
        member: {name: Partition(*row) for name, row in found.items()}
        for member, (_, found) in zip(members, answers)
        if found
    }
    by_node = {member.id: found for member, found in holdings.items()}
    shards.require_all(_known(job).get("names", ()), by_node)
    if not holdings:
        hosts = ", ".join(member.host for member in members)
        raise FerryError(
            f"nothing on {hosts} matches {shape.shards}", "another --shards, in quotes"
        )
    assignment = shards.assign(by_node, {m.id: m.host for m in holdings}.__getitem__)
    # A worker with nothing to read would keep the others waiting.
    assignment = {node: share for node, share in assignment.items() if share}
    holdings = {member: found for member, found in holdings.items() if member.id in assignment}
    names = sorted(name for share in assignment.values() for name in share)
    records.write(job.path / _RECORD, {"names": names}, durable=True)
    sizes = [sum(found[n].size for n in assignment[m.id]) for m, found in holdings.items()]
    job.task.last_attempt().note(
        f"{count_of(len(names), 'partition')} on {count_of(len(holdings), 'node')}, "
        f"from {format_size(min(sizes))} to {format_size(max(sizes))} for each"
    )
    return {
        node: Share([f"{tops[node]}/{name}" for name in own]) for node, own in assignment.items()
    }


def _once_settled(
    job: Job, cache: Cache, members: Sequence[NodeClient], pause: Callable[[float], None]
) -> dict[str, Share]:
    """A retry can come before Ignite has noticed what made the last attempt fail."""
    is_retry = job.task.last_attempt().number > 1
    deadline = time.monotonic() + peers.silence_s(job)
    while True:
        try:
            return _of_cache(job, cache, members)
        except NodeLost:
            raise
        except FerryError as error:
            may_pass = is_retry or isinstance(error, ignite.Disagreement)
            if not may_pass or time.monotonic() > deadline:
                raise
        pause(_SETTLING_POLL_S)


def _of_cache(job: Job, cache: Cache, members: Sequence[NodeClient]) -> dict[str, Share]:
    answers = threads.side_by_side(lambda member: member.call("ignite"), members)
    views = [answer and records.from_json(View, answer) for answer in answers]
    places = ignite.readers(cache, [(member.host, view) for member, view in zip(members, views)])
    census = ignite.census_of(views[places[0]])
    if earlier := _known(job).get("census") or (job.plan.shape and job.plan.shape.census):
        ignite.require_whole(cache, records.from_json(ignite.Census, earlier), census)
    records.write(job.path / _RECORD, {"census": census._asdict()}, durable=True)
    job.task.last_attempt().note(
        f"{count_of(census.rows, 'row')} of {cache.name}, in "
        f"{count_of(sum(len(views[place].partitions) for place in places), 'partition')} "
        f"on {count_of(len(places), 'node')}"
    )
    return {members[p].id: Share(views[p].partitions, views[p].access) for p in places}


def _known(job: Job) -> Json:
    """What an earlier attempt found, or the job that this one resumes."""
    own, resumed = records.read(job.path / _RECORD), job.plan.topology.resumes
    if not own and resumed and (own := records.read(job.root.jobs / resumed / "0" / _RECORD)):
        records.write(job.path / _RECORD, own, durable=True)  # for a job that resumes this one
    return own or {}
