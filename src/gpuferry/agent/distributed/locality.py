"""Which nodes get a worker for `--shards`, and which partitions each of them reads."""

from __future__ import annotations

from typing import Sequence

from gpuferry.agent import records
from gpuferry.agent.distributed import peers, shards
from gpuferry.agent.distributed.member import Member
from gpuferry.agent.distributed.shards import Partition
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job
from gpuferry.agent.quantities import count_of, format_size


def share_out(job: Job, members: Sequence[Member]) -> dict[str, list[str]]:
    """Paths by node, for those that hold any partition."""
    shape = job.plan.shape
    assert shape
    answers = peers.side_by_side(lambda m: m.call("partitions", pattern=shape.shards), members)
    tops = {member.id: top for member, (top, _) in zip(members, answers)}
    holdings = {
        member: {name: Partition(*row) for name, row in found.items()}
        for member, (_, found) in zip(members, answers)
        if found
    }
    by_host = {member.host: found for member, found in holdings.items()}
    shards.require_all(_known_partitions(job), by_host)
    if not holdings:
        hosts = ", ".join(member.host for member in members)
        raise FerryError(
            f"nothing on {hosts} matches {shape.shards}", "another --shards, in quotes"
        )
    by_node = {member.id: found for member, found in holdings.items()}
    assignment = shards.assign(by_node, {m.id: m.host for m in holdings}.__getitem__)
    # A worker with nothing to read would keep the others waiting.
    assignment = {node: share for node, share in assignment.items() if share}
    holdings = {member: found for member, found in holdings.items() if member.id in assignment}
    names = sorted(name for share in assignment.values() for name in share)
    records.write(job.path / "partitions.json", {"names": names}, durable=True)
    sizes = [sum(found[n].size for n in assignment[m.id]) for m, found in holdings.items()]
    job.task.last_attempt().note(
        f"{count_of(len(names), 'partition')} on {count_of(len(holdings), 'node')}, "
        f"from {format_size(min(sizes))} to {format_size(max(sizes))} for each"
    )
    return {node: [f"{tops[node]}/{name}" for name in share] for node, share in assignment.items()}


def _known_partitions(job: Job) -> list[str]:
    """Those of an earlier attempt, or of the job that this one resumes."""
    assert job.plan.shape
    for whole in filter(None, (job.id, job.plan.shape.resumes)):
        if record := records.read(job.root.jobs / whole / "0" / "partitions.json"):
            return list(record["names"])
    return []
