"""Data locality for `--shards`: which nodes get a worker, and which partitions each reads."""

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


def assign_partitions(
    job: Job, nodes: Sequence[NodeClient], pause: Callable[[float], None]
) -> dict[str, Share]:
    """Return the share of each node that holds any partition."""
    cache = Cache.named_by(job.plan.topology.shards)
    found = _once_settled(job, cache, nodes, pause) if cache else _of_files(job, nodes)
    chief = next(node for node in nodes if node.id in found)
    if not chief.report["sees_chief"]:
        raise FerryError(
            f"{job.plan.host} has the job's checkpoints, but no partitions any more",
            f"ferry resume {job.id}, which takes them to another host",
        )
    return found


def _of_files(job: Job, nodes: Sequence[NodeClient]) -> dict[str, Share]:
    pattern = job.plan.topology.shards
    answers = threads.map_in_threads(lambda n: n.call("partitions", pattern=pattern), nodes)
    tops = {node.id: top for node, (top, _) in zip(nodes, answers)}
    hosts = {node.id: node.host for node in nodes}
    holdings = {
        node.id: {name: Partition(*row) for name, row in found.items()}
        for node, (_, found) in zip(nodes, answers)
        if found
    }
    shards.require_all(_known(job).get("names", ()), holdings)
    if not holdings:
        asked = ", ".join(hosts.values())
        raise FerryError(f"nothing on {asked} matches {pattern}", "another --shards, in quotes")
    assignment = shards.assign(holdings, hosts.__getitem__)
    # A worker with nothing to read would keep the others waiting.
    assignment = {node_id: share for node_id, share in assignment.items() if share}
    names = sorted(name for share in assignment.values() for name in share)
    records.write(job.path / _RECORD, {"names": names}, durable=True)
    sizes = [sum(holdings[n][name].size for name in own) for n, own in assignment.items()]
    job.task.last_attempt().note(
        f"{count_of(len(names), 'partition')} on {count_of(len(assignment), 'node')}, "
        f"from {format_size(min(sizes))} to {format_size(max(sizes))} for each"
    )
    return {
        node_id: Share([f"{tops[node_id]}/{name}" for name in own])
        for node_id, own in assignment.items()
    }


def _once_settled(
    job: Job, cache: Cache, nodes: Sequence[NodeClient], pause: Callable[[float], None]
) -> dict[str, Share]:
    """Ask Ignite until its nodes agree, since a retry can begin before it notices a lost node."""
    is_retry = job.task.last_attempt().number > 1
    deadline = time.monotonic() + peers.silence_s(job)
    while True:
        try:
            return _of_cache(job, cache, nodes)
        except NodeLost:
            raise
        except FerryError as error:
            is_transient = is_retry or isinstance(error, ignite.Disagreement)
            if not is_transient or time.monotonic() > deadline:
                raise
        pause(_SETTLING_POLL_S)


def _of_cache(job: Job, cache: Cache, nodes: Sequence[NodeClient]) -> dict[str, Share]:
    answers = threads.map_in_threads(lambda node: node.call("ignite"), nodes)
    views = [answer and records.from_json(View, answer) for answer in answers]
    places = ignite.readers(cache, [(node.host, view) for node, view in zip(nodes, views)])
    census = ignite.census_of(views[places[0]])
    if earlier := _known(job).get("census") or job.plan.topology.census:
        ignite.require_whole(cache, records.from_json(ignite.Census, earlier), census)
    records.write(job.path / _RECORD, {"census": census._asdict()}, durable=True)
    job.task.last_attempt().note(
        f"{count_of(census.rows, 'row')} of {cache.name}, in "
        f"{count_of(sum(len(views[place].partitions) for place in places), 'partition')} "
        f"on {count_of(len(places), 'node')}"
    )
    return {nodes[p].id: Share(views[p].partitions, views[p].access) for p in places}


def _known(job: Job) -> Json:
    """Return the partitions that an earlier attempt found, or the job that this one resumes."""
    own, resumed = records.read(job.path / _RECORD), job.plan.topology.resumes
    if not own and resumed and (own := records.read(job.root.jobs / resumed / "0" / _RECORD)):
        records.write(job.path / _RECORD, own, durable=True)  # for a job that resumes this one
    return own or {}
