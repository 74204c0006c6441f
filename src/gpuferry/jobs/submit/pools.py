"""Chooses among the hosts of a pool, and moves a waiting job to one that has come free."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import Console
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs import connections, migration
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import inputs
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.jobs.submit.packing import Packer
from gpuferry.jobs.submit.submission import Submission, plan_for
from gpuferry.link.client import AgentClient
from gpuferry.plan import spec as specs
from gpuferry.plan.config import Target
from gpuferry.plan.spec import Spec


class Offer(NamedTuple):
    """The job's plan for one host of a pool, and how soon it would start there."""

    spec: Spec  # for this host
    plan: Json
    outlook: Json

    @property
    def starts_now(self) -> bool:
        return bool(self.outlook["starts_now"] and self.plan["gpus"]["number"])

    def room(self, *, only_free: bool) -> int:
        """Return how many such jobs the host can run at once. Without GPUs, hosts count alike."""
        gpus = self.outlook["free_gpus" if only_free else "gpus"]
        return gpus // number if (number := self.plan["gpus"]["number"]) else 1

    @property
    def rank(self) -> tuple[float, ...]:
        """The key by which offers are sorted, the best first."""
        outlook = self.outlook
        return (
            not outlook["starts_now"],
            outlook["is_stalled"],
            0 if outlook["starts_now"] else (outlook["ahead"] + 1) / max(outlook["gpus"], 1),
            not outlook["has_data"],
            not outlook["has_environment"],
        )


def offers(
    spec: Spec,
    earlier: PreviousJob | None,
    reporter: Reporter,
    among: Mapping[str, Spec] | None = None,
    connection_pool: ConnectionPool | None = None,
) -> list[Offer]:
    """Return an offer from each host that could run the job, best first; ties in pool order."""
    members = among or specs.for_members(spec)
    with ExitStack() as links:
        job_request = inputs.gather(spec, earlier, Console(), Packer(reporter), links)

    def ask(backend: Backend, target: Target) -> Offer:
        backend.refuse_unsupported(spec.typed)
        own, facts = members[target.address], backend.facts()
        planned = plan_for(
            backend, job_request._replace(spec=own), facts, Packer(reporter), resolves=False
        )
        plan = records.to_json(planned.plan._replace(sweep=None))
        return Offer(own, plan, backend.outlook(plan))

    targets = [member.target for member in members.values()]
    answers = connections.query_all(
        targets,
        ask,
        lambda offer: offer.starts_now and not (spec.shape or spec.sweep),
        connection_pool,
    )
    found = list(connections.answered(answers, reporter.warn).values())
    on_gpu = [offer for offer in found if offer.plan["gpus"]["number"]]
    # If the hosts with GPUs are out of reach, the job must not fall back to a host with only CPUs.
    if not on_gpu and len(found) < len(targets) and spec.options.gpus is None:
        raise FerryError("no host of the pool with a GPU will do", "--gpus 0 for the CPU")
    return sorted(on_gpu or found, key=lambda offer: offer.rank)


def free_among(others: Sequence[Offer]) -> Offer | None:
    """Ask the hosts again, and return the best offer on which the job would start now."""
    by_address = {offer.spec.target.address: offer for offer in others}

    def ask(backend: Backend, target: Target) -> Offer:
        offer = by_address[target.address]
        return offer._replace(outlook=backend.outlook(offer.plan))

    targets = [offer.spec.target for offer in others]
    answers = connections.query_all(targets, ask, lambda offer: offer.starts_now).values()
    free = [offer for offer in answers if isinstance(offer, Offer) and offer.starts_now]
    return min(free, key=lambda offer: offer.rank, default=None)


def move(
    job: KnownJob, source: AgentClient, offer: Offer, console: Console, reporter: Reporter
) -> None:
    """Submit a successor with the job's original code. `migration.settle` tells the outcome.

    The job is held only once the other host has all its files, so it can start until then.
    """
    with ExitStack() as links, backends.connect(offer.spec.target) as destination:
        earlier = inputs.load_previous(job, None, links, resume=False)._replace(as_it_was=True)
        submission = Submission(destination, offer.spec, console, reporter, earlier)
        submission.before_accepting = lambda successor_id: migration.hold(job, source, successor_id)
        submission.submit()
