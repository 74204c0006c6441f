"""Submits a distributed job.

On plain hosts the nodes are submitted first, and then the job that coordinates them.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from gpuferry.core.model.plan import HOST, Console
from gpuferry.core.model.state import KILL
from gpuferry.core.model.topology import SECRET, Endpoint, Topology, node_id
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import map_in_threads
from gpuferry.jobs import index
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter, WithoutBars
from gpuferry.jobs.submit import internal_jobs, node_selection
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.jobs.submit.node_selection import NodeHost
from gpuferry.jobs.submit.packing import Packer
from gpuferry.jobs.submit.submission import Submission, plan_for
from gpuferry.plan.planner import JobRequest, Planned
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.builds import numbers


def submission(
    spec: Spec, earlier: PreviousJob | None, reporter: Reporter, connection_pool: ConnectionPool
) -> Submission:
    spec, topology = node_selection.with_topology(spec, earlier, reporter)
    if spec.target.is_pool or connection_pool[spec.target].scheduler == HOST:
        hosts, topology = node_selection.choose_hosts(
            spec, topology, earlier, reporter, connection_pool
        )
        started: Submission = _OnHosts(spec, topology, hosts, reporter, earlier)
    else:
        backend = connection_pool[spec.target]
        backend.link.on_trouble = reporter.say
        if not spec.options.dry_run:
            backend.expect_job(spec.options)
        started = Submission(backend, spec, Console(), reporter, earlier)
        started.probe_nodes = internal_jobs.probe_nodes
    started.secrets[SECRET] = os.urandom(32).hex()
    return started


class _OnHosts(Submission):
    """Submits to hosts with no scheduler.

    Nodes only prepare until the job itself is accepted, so a launch that is cut short runs nothing.
    """

    def __init__(
        self,
        spec: Spec,
        topology: Topology,
        hosts: Sequence[NodeHost],
        reporter: Reporter,
        earlier: PreviousJob | None,
    ) -> None:
        workers = sum(not host.is_for_servers for host in hosts)
        networks = {host.facts.network for host in hosts}
        self._topology = topology = topology._replace(
            nodes=workers if topology.shards else topology.nodes,
            most_nodes=workers if topology.shards else min(topology.most_nodes, workers),
            is_on_one_network=len(networks) == 1 and None not in networks,
        )
        self._hosts = [host._replace(spec=host.spec._replace(shape=topology)) for host in hosts]
        self._pool = spec.target if spec.target.is_pool else None
        self._nodes: dict[str, NodeHost] = {}
        lead = self._hosts[0].spec
        named = lead._replace(target=lead.target._replace(name=spec.target.name))
        super().__init__(hosts[0].backend, named, Console(), reporter, earlier)

    def withdraw(self) -> None:
        super().withdraw()
        self._kill_nodes()

    def _known(self, job_request: JobRequest) -> KnownJob:
        return (
            super()._known(job_request)._replace(target=self._hosts[0].spec.target, pool=self._pool)
        )

    def _complete(self, job_request: JobRequest, packer: Packer) -> JobRequest:
        """Pin one framework release. Otherwise each host would get the newest for its driver."""
        plans = [self._plan_on(host, job_request, packer) for host in self._hosts]
        workers = [
            plan for plan, host in zip(plans, self._hosts, strict=True) if not host.is_for_servers
        ]
        if len({planned.plan.gpus.number > 0 for planned in workers}) > 1:
            without = ", ".join(p.plan.host for p in workers if not p.plan.gpus.number)
            raise FerryError(f"{without} has no GPU, unlike the others", "--gpus 0, or other hosts")
        if releases := [planned.release for planned in plans if planned.release]:
            name, version = min(releases, key=lambda release: numbers(release[1]))
            job_request = job_request._replace(
                preferred=job_request.preferred or [f"{name}=={version}"]
            )
        return job_request

    def _send(self, job_request: JobRequest, packer: Packer) -> KnownJob:
        self._nodes = {
            node_id(job_request.id, number): host for number, host in enumerate(self._hosts)
        }
        try:
            endpoints = map_in_threads(
                lambda node: self._submit_node(node, job_request, packer), self._nodes
            )
            whole = job_request.spec._replace(shape=self._topology._replace(endpoints=endpoints))
            return super()._send(job_request._replace(spec=whole), packer)
        except FerryError:
            if not index.load(job_request.id):  # a job still in the index may be running
                self._kill_nodes()
            raise

    def _submit_node(self, node: str, job_request: JobRequest, packer: Packer) -> Endpoint:
        host = self._nodes[node]
        part = Submission(host.backend, host.spec, Console(), WithoutBars(self._reporter))
        part.secrets[SECRET] = self.secrets[SECRET]
        own = job_request._replace(spec=host.spec, node=node)
        _, report = part.deliver(own, self._plan_on(host, own, packer), packer)
        endpoint = records.from_json(Endpoint, report.endpoint or {})
        return endpoint._replace(is_for_servers=host.is_for_servers)

    def _plan_on(self, host: NodeHost, job_request: JobRequest, packer: Packer) -> Planned:
        return plan_for(host.backend, job_request._replace(spec=host.spec), host.facts, packer)

    def _kill_nodes(self) -> None:
        def kill(node: str) -> None:
            with suppress(FerryError):
                self._nodes[node].backend.cancel(node, KILL)

        map_in_threads(kill, self._nodes)
