"""Starting a distributed job: its nodes side by side, and then the whole, which sets them going."""

import os
from collections.abc import Sequence
from contextlib import suppress

from gpuferry.core.model.plan import Console
from gpuferry.core.model.state import KILL
from gpuferry.core.model.topology import SECRET, Endpoint, node_id
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import side_by_side
from gpuferry.jobs import index
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter, WithoutBars
from gpuferry.jobs.submit import node_selection
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.jobs.submit.node_selection import Recruit
from gpuferry.jobs.submit.packing import Packer
from gpuferry.jobs.submit.submission import Submission, plan_for
from gpuferry.plan.planner import JobRequest, Planned
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.builds import numbers


def submission(
    spec: Spec, earlier: PreviousJob | None, reporter: Reporter, board: ConnectionPool
) -> Submission:
    spec = node_selection.shaped(spec, earlier, reporter)
    if spec.target.is_pool or not board[spec.target].scheduler:
        hosts = node_selection.recruit(spec, earlier, reporter, board)
        started: Submission = _OnHosts(spec, hosts, reporter, earlier)
    else:
        backend = board[spec.target]
        backend.link.on_trouble = reporter.say
        if not spec.options.dry_run:
            backend.expect_job(spec.options)
        started = Submission(backend, spec, Console(), reporter, earlier)
    started.secrets[SECRET] = os.urandom(32).hex()
    return started


class _OnHosts(Submission):
    """Until the whole is accepted the nodes only get ready, so a launch cut short runs nothing."""

    def __init__(
        self, spec: Spec, hosts: Sequence[Recruit], reporter: Reporter, earlier: PreviousJob | None
    ) -> None:
        shape = hosts[0].spec.shape
        assert shape
        workers = sum(not host.is_for_servers for host in hosts)
        networks = {host.facts.network for host in hosts}
        shape = shape._replace(
            nodes=workers if shape.shards else shape.nodes,
            most_nodes=workers if shape.shards else min(shape.most_nodes, workers),
            is_on_one_network=len(networks) == 1 and None not in networks,
        )
        self._hosts = [host._replace(spec=host.spec._replace(shape=shape)) for host in hosts]
        self._pool = spec.target if spec.target.is_pool else None
        self._nodes: dict[str, Recruit] = {}
        lead = self._hosts[0].spec
        named = lead._replace(target=lead.target._replace(name=spec.target.name))
        super().__init__(hosts[0].backend, named, Console(), reporter, earlier)

    def withdraw(self) -> None:
        super().withdraw()
        self._recall_nodes()

    def _known(self, order: JobRequest) -> KnownJob:
        return super()._known(order)._replace(target=self._hosts[0].spec.target, pool=self._pool)

    def _complete(self, order: JobRequest, packer: Packer) -> JobRequest:
        """Hosts with different drivers would each get the newest release that theirs allows."""
        plans = [self._plan_on(host, order, packer) for host in self._hosts]
        workers = [
            plan for plan, host in zip(plans, self._hosts, strict=True) if not host.is_for_servers
        ]
        if len({planned.plan.gpus.number > 0 for planned in workers}) > 1:
            without = ", ".join(p.plan.host for p in workers if not p.plan.gpus.number)
            raise FerryError(f"{without} has no GPU, unlike the others", "--gpus 0, or other hosts")
        if releases := [planned.release for planned in plans if planned.release]:
            name, version = min(releases, key=lambda release: numbers(release[1]))
            order = order._replace(preferred=order.preferred or [f"{name}=={version}"])
        return order

    def _send(self, order: JobRequest, packer: Packer) -> KnownJob:
        shape = order.spec.shape
        assert shape
        self._nodes = {node_id(order.id, number): host for number, host in enumerate(self._hosts)}
        try:
            endpoints = side_by_side(lambda node: self._enlist(node, order, packer), self._nodes)
            whole = order.spec._replace(shape=shape._replace(endpoints=endpoints))
            return super()._send(order._replace(spec=whole), packer)
        except FerryError:
            if not index.load(order.id):  # or the reply was lost, and it may be running
                self._recall_nodes()
            raise

    def _enlist(self, node: str, order: JobRequest, packer: Packer) -> Endpoint:
        host = self._nodes[node]
        part = Submission(host.backend, host.spec, Console(), WithoutBars(self._reporter))
        part.secrets[SECRET] = self.secrets[SECRET]
        own = order._replace(spec=host.spec, node=node)
        _, report = part.deliver(own, self._plan_on(host, own, packer), packer)
        endpoint = records.from_json(Endpoint, report.endpoint or {})
        return endpoint._replace(is_for_servers=host.is_for_servers)

    def _plan_on(self, host: Recruit, order: JobRequest, packer: Packer) -> Planned:
        return plan_for(host.backend, order._replace(spec=host.spec), host.facts, packer)

    def _recall_nodes(self) -> None:
        def recall(node: str) -> None:
            with suppress(FerryError):
                self._nodes[node].backend.cancel(node, KILL)

        side_by_side(recall, self._nodes)
