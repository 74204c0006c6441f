"""Chooses the hosts of a pool that a distributed job is sent to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model import ignite
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.ignite import (
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    OWNER,
    PASSWORD,
    TLS_FILES,
    USER,
    Cache,
    Census,
    View,
)
from gpuferry.core.model.topology import Topology
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.threads import map_in_threads
from gpuferry.jobs import connections, index
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import pools
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.plan import spec as specs
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec, read_secrets
from gpuferry.plan.topology import ScriptTraits, topology_of, traits_of, warnings_about

_IGNITE_COMPANIONS = {USER: PASSWORD, PASSWORD: USER, CERT_FILE: CA_FILE, KEY_FILE: CERT_FILE}


class CannotWaitThere(FerryError):
    """The host of a pipeline's earlier step cannot lead this distributed job."""


class NodeHost(NamedTuple):
    spec: Spec  # for this host
    backend: Backend
    facts: HostFacts
    is_for_servers: bool = False


def with_topology(
    spec: Spec, earlier: PreviousJob | None, reporter: Reporter
) -> tuple[Spec, Topology]:
    """Return the spec with its topology, and that topology. A rerun goes by its stored script."""
    stored = earlier and earlier.plan.spec.get("usage")
    used = records.from_json(ScriptTraits, stored) if stored else traits_of(spec)
    topology = topology_of(spec, used)
    if Cache.named_by(topology.shards):
        _ignite_settings(spec.options)  # validate now, even if the target cannot be asked yet
    if earlier and earlier.resume:
        topology = topology._replace(resumes=earlier.job.id)
        if earlier.plan.shape and earlier.plan.shape.shards == topology.shards:
            topology = topology._replace(census=earlier.plan.shape.census)
    for warning in warnings_about(topology, used, spec.options):
        reporter.warn(warning)
    return spec._replace(shape=topology, usage=used._asdict()), topology


def choose_hosts(
    spec: Spec,
    topology: Topology,
    earlier: PreviousJob | None,
    reporter: Reporter,
    connection_pool: ConnectionPool,
) -> tuple[list[NodeHost], Topology]:
    """Return the job's hosts, and its topology with any census of an Ignite cache.

    The coordinator's host comes first, and the others in the order in which they are to be used.
    """
    members = specs.for_members(spec)
    _require(spec, topology, len(members), "names")
    targets = [member.target for member in members.values()]
    answers = connections.query_all(
        targets,
        lambda backend, _: _query_host(backend, spec, topology.shards),
        connection_pool=connection_pool,
    )
    for address, answer in answers.items():
        if isinstance(answer, FerryError) and topology.shards:
            hint = f"--on without {address}, if the others hold all of its partitions"
            raise FerryError(f"cannot tell which partitions {address} has: {answer.message}", hint)
    found = connections.answered(answers, reporter.warn)
    hosts = [
        NodeHost(members[a], connection_pool[members[a].target], facts)
        for a, (facts, _) in found.items()
    ]
    _require(spec, topology, len(hosts), "reaches")
    if cache := Cache.named_by(topology.shards):
        asked = {host.spec.target.address: (host.backend, host.spec.options) for host in hosts}
        addresses, census = _ignite_holders(cache, asked)
        topology = topology._replace(census=topology.census or census._asdict())
    else:
        addresses = [address for address, (_, has_files) in found.items() if has_files]
    holding = [host for host in hosts if host.spec.target.address in addresses]
    step = index.find(spec.options.after[0]) if spec.options.after else None
    waiting = [host for host in hosts if step and host.spec.target.place == step.target.place]
    # Parameter servers get the hosts least useful to workers; in a tie, the last ones named.
    by_use = sorted(hosts, key=lambda h: (h not in waiting, h not in holding, -len(h.facts.gpus)))
    servers = by_use[::-1][: topology.server_nodes]
    others = [host for host in hosts if host not in servers]
    if topology.shards:
        workers = _holders(spec, topology, [host for host in others if host in holding])
    else:
        workers = _workers(spec, topology, others, earlier, reporter, connection_pool)
    if earlier and earlier.resume:  # lead from the host that has the earlier job's checkpoints
        workers.sort(key=lambda host: host.spec.target.place != earlier.job.target.place)
    if step:
        workers = _led_from(step, waiting, workers)
    if cache and spec.options.retries:  # add spares, to which partitions may move before a retry
        alike = [host for host in others if bool(host.facts.gpus) == bool(workers[0].facts.gpus)]
        workers += [host for host in alike if host not in holding]
    return [*workers, *map(_for_servers, servers)], topology


def _led_from(step: KnownJob, its_hosts: list[NodeHost], workers: list[NodeHost]) -> list[NodeHost]:
    """Put the earlier step's host first, since only a supervisor there can wait for it."""
    if not any(host in workers for host in its_hosts):
        raise CannotWaitThere(f"no worker can run on {step.target.name}, where that job is")
    return sorted(workers, key=lambda host: host not in its_hosts)


def _query_host(backend: Backend, spec: Spec, pattern: str | None) -> tuple[HostFacts, bool]:
    """Return the host's facts, and whether it has files that match the pattern of the shards."""
    backend.refuse_unsupported(spec.typed)
    if not spec.options.dry_run:
        backend.expect_job(spec.options)
    facts = backend.facts()
    if not pattern or Cache.named_by(pattern):
        return facts, False
    return facts, bool(backend.agent.host.count_partitions(pattern))


def _require(spec: Spec, topology: Topology, count: int, verb: str) -> None:
    if count < (needed := topology.nodes + topology.server_nodes):
        hint = f"--on with more hosts, fewer --nodes, or --workers-per-node {needed} on one"
        refuse = UsageError if verb == "names" else FerryError
        raise refuse(
            f"the job needs {needed} hosts, and --on {spec.target.name} {verb} {count}", hint
        )


def _holders(spec: Spec, topology: Topology, holders: list[NodeHost]) -> list[NodeHost]:
    if not holders:
        raise FerryError(
            f"nothing on {spec.target.name} matches {topology.shards}",
            "a path on the hosts, in quotes; one that is relative starts in your home there",
        )
    if "nodes" in spec.typed and topology.nodes != len(holders):
        have = count_of(len(holders), "host")
        raise UsageError(f"the partitions are on {have}, and each gets a worker", "no --nodes")
    return holders


def _workers(
    spec: Spec,
    topology: Topology,
    hosts: Sequence[NodeHost],
    earlier: PreviousJob | None,
    reporter: Reporter,
    connection_pool: ConnectionPool,
) -> list[NodeHost]:
    """Return the workers' hosts, with spares for lost nodes; or all, if the job has to wait."""
    if len(hosts) == topology.nodes:
        return list(hosts)
    by_address = {host.spec.target.address: host for host in hosts}
    members = {address: host.spec for address, host in by_address.items()}
    offers = pools.offers(spec, earlier, reporter, members, connection_pool)
    _require(spec, topology, len(offers) + topology.server_nodes, "has fit for it only")
    starts_now = all(offer.outlook["starts_now"] for offer in offers[: topology.most_nodes])
    if starts_now and not spec.options.after:
        offers = offers[: topology.most_nodes + spec.options.retries]
    return [by_address[offer.spec.target.address] for offer in offers]


def _for_servers(host: NodeHost) -> NodeHost:
    options = host.spec.options._replace(gpus=(None, 0), gpu_ids=None)
    return host._replace(spec=host.spec._replace(options=options), is_for_servers=True)


def _ignite_settings(options: Options) -> dict[str, str]:
    """Return the variables and secrets that say how to connect to Ignite."""
    if PASSWORD in options.env:
        raise UsageError(
            f"--env would keep {PASSWORD} in the job's record", f"--secret {PASSWORD} in its place"
        )
    given = {**options.env, **read_secrets(options)}
    names = (USER, PASSWORD, OWNER, *TLS_FILES)
    settings = {name: given[name] for name in names if given.get(name)}
    for name, companion in _IGNITE_COMPANIONS.items():
        if name in settings and companion not in settings:
            way = f"--env {companion}=PATH" if companion in TLS_FILES else f"--secret {companion}"
            raise UsageError(f"{name} is of no use without {companion}", way)
    for name in (USER, PASSWORD):
        if not settings.get(name, "").isascii():
            raise UsageError(f"pyignite cannot send an {name} with characters outside ASCII")
    return settings


def _ignite_holders(
    cache: Cache, hosts: Mapping[str, tuple[Backend, Options]]
) -> tuple[list[str], Census]:
    """Return the addresses of the hosts with partitions, and the cache's census.

    The coordinator asks again when the job starts, and its answer overrides this one.
    """

    def look(address: str) -> View | None:
        backend, options = hosts[address]
        view = backend.agent.host.ignite_view(cache._asdict(), _ignite_settings(options))
        return records.from_json(View, view) if view else None

    views = list(zip(hosts, map_in_threads(look, hosts), strict=True))
    addresses = [views[place][0] for place in ignite.readers(cache, views)]
    return addresses, next(ignite.census_of(view) for _, view in views if view)
