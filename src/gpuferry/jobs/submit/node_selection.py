"""Choosing the hosts of a pool that a distributed job is sent to."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.ignite import Cache
from gpuferry.core.model.topology import Topology
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.jobs import connections
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import ignite, pools
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.plan import spec as specs
from gpuferry.plan import topology
from gpuferry.plan.spec import Spec
from gpuferry.plan.topology import ScriptTraits


class Recruit(NamedTuple):
    spec: Spec  # for this host
    backend: Backend
    facts: HostFacts
    is_for_servers: bool = False


def shaped(spec: Spec, earlier: PreviousJob | None, reporter: Reporter) -> Spec:
    """A job that is run again has the script that it had, whatever is here now."""
    stored = earlier and earlier.plan.spec.get("usage")
    used = records.from_json(ScriptTraits, stored) if stored else topology.traits_of(spec)
    shape = topology.topology_of(spec, used)
    if Cache.named_by(shape.shards):
        ignite.settings_of(spec.options)  # also a target that cannot be asked yet needs them right
    if earlier and earlier.resume:
        shape = shape._replace(resumes=earlier.job.id)
        if earlier.plan.shape and earlier.plan.shape.shards == shape.shards:
            shape = shape._replace(census=earlier.plan.shape.census)
    for warning in topology.warnings_about(shape, used, spec.options):
        reporter.warn(warning)
    return spec._replace(shape=shape, usage=used._asdict())


def recruit(
    spec: Spec, earlier: PreviousJob | None, reporter: Reporter, board: ConnectionPool
) -> list[Recruit]:
    """The coordinator's host first, and then in the order in which they are to be used."""
    shape, members = spec.shape, specs.for_members(spec)
    assert shape
    _require(spec, len(members), "names")
    targets = [member.target for member in members.values()]
    answers = connections.query_all(targets, lambda backend, _: _greet(backend, spec), board=board)
    for address, answer in answers.items():
        if isinstance(answer, FerryError) and shape.shards:
            hint = f"--on without {address}, if the others hold all of its partitions"
            raise FerryError(f"cannot tell which partitions {address} has: {answer.message}", hint)
    found = connections.answered(answers, reporter.warn)
    hosts = [
        Recruit(members[a], board[members[a].target], facts) for a, (facts, _) in found.items()
    ]
    _require(spec, len(hosts), "reaches")
    if cache := Cache.named_by(shape.shards):
        asked = {host.spec.target.address: (host.backend, host.spec.options) for host in hosts}
        addresses, census = ignite.holders(cache, asked)
        shape = shape._replace(census=shape.census or census._asdict())
        hosts = [host._replace(spec=host.spec._replace(shape=shape)) for host in hosts]
    else:
        addresses = [address for address, (_, has_files) in found.items() if has_files]
    holding = [host for host in hosts if host.spec.target.address in addresses]
    # The servers get the hosts that workers have least use for, and of equals the last.
    servers = sorted(hosts, key=lambda h: (h not in holding, -len(h.facts.gpus)))[::-1][
        : shape.server_nodes
    ]
    others = [host for host in hosts if host not in servers]
    if shape.shards:
        workers = _holders(spec, [host for host in others if host in holding])
    else:
        workers = _workers(spec, others, earlier, reporter, board)
    if earlier and earlier.resume:  # where its checkpoints are
        workers.sort(key=lambda host: host.spec.target.place != earlier.job.target.place)
    if cache and spec.options.retries:  # by then partitions may have moved to them
        alike = [host for host in others if bool(host.facts.gpus) == bool(workers[0].facts.gpus)]
        workers += [host for host in alike if host not in holding]
    return [*workers, *map(_for_servers, servers)]


def _greet(backend: Backend, spec: Spec) -> tuple[HostFacts, bool]:
    assert spec.shape
    backend.refuse_unsupported(spec.typed)
    if not spec.options.dry_run:
        backend.expect_job(spec.options)
    facts, pattern = backend.facts(), spec.shape.shards
    if not pattern or Cache.named_by(pattern):
        return facts, False
    return facts, bool(backend.agent.host.count_partitions(pattern))


def _require(spec: Spec, count: int, verb: str) -> None:
    assert spec.shape
    if count < (needed := spec.shape.nodes + spec.shape.server_nodes):
        hint = f"--on with more hosts, fewer --nodes, or --workers-per-node {needed} on one"
        refuse = UsageError if verb == "names" else FerryError
        raise refuse(
            f"the job needs {needed} hosts, and --on {spec.target.name} {verb} {count}", hint
        )


def _holders(spec: Spec, holders: list[Recruit]) -> list[Recruit]:
    assert spec.shape
    if not holders:
        raise FerryError(
            f"nothing on {spec.target.name} matches {spec.shape.shards}",
            "a path on the hosts, in quotes; one that is relative starts in your home there",
        )
    if "nodes" in spec.typed and spec.shape.nodes != len(holders):
        have = count_of(len(holders), "host")
        raise UsageError(f"the partitions are on {have}, and each gets a worker", "no --nodes")
    return holders


def _workers(
    spec: Spec,
    hosts: Sequence[Recruit],
    earlier: PreviousJob | None,
    reporter: Reporter,
    board: ConnectionPool,
) -> list[Recruit]:
    """With spares: for lost nodes, and all that there are if the job has to wait."""
    shape: Topology | None = spec.shape
    assert shape
    if len(hosts) == shape.nodes:
        return list(hosts)
    by_address = {host.spec.target.address: host for host in hosts}
    members = {address: host.spec for address, host in by_address.items()}
    offers = pools.offers(spec, earlier, reporter, members, board)
    _require(spec, len(offers) + shape.server_nodes, "has fit for it only")
    if all(offer.outlook["starts_now"] for offer in offers[: shape.most_nodes]):
        offers = offers[: shape.most_nodes + spec.options.retries]
    return [by_address[offer.spec.target.address] for offer in offers]


def _for_servers(host: Recruit) -> Recruit:
    options = host.spec.options._replace(gpus=(None, 0), gpu_ids=None)
    return host._replace(spec=host.spec._replace(options=options), is_for_servers=True)
