"""Connects and makes the submission that suits a spec. The command line and the API start here.

Most imports come after `connect`, so that the host wakes up while they load.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpuferry import backends
from gpuferry.plan.spec import Spec

if TYPE_CHECKING:
    from gpuferry.jobs.reporter import Reporter
    from gpuferry.jobs.submit.inputs import PreviousJob
    from gpuferry.jobs.submit.pools import Offer
    from gpuferry.jobs.submit.submission import Submission


@contextmanager
def prepared(
    spec: Spec, earlier: "PreviousJob | None", reporter: "Reporter", *, is_attached: bool = False
) -> Iterator[tuple["Submission", Sequence["Offer"]]]:
    """Yield a submission that is connected during the block, and any pool's offers, best first.

    With `is_attached`, the caller will follow the job from its start, on the user's terminal.
    """
    if spec.options.from_ or spec.options.after:
        from gpuferry.jobs.submit import pipelines

        spec = pipelines.resolve(spec, reporter)
    if spec.options.is_distributed:
        from gpuferry.jobs.connections import ConnectionPool
        from gpuferry.jobs.submit import distributed, pipelines
        from gpuferry.jobs.submit.node_selection import CannotWaitThere

        with ConnectionPool() as connection_pool:
            try:
                whole = distributed.submission(spec, earlier, reporter, connection_pool)
            except CannotWaitThere as obstacle:
                spec = pipelines.wait_here(spec, obstacle.message, reporter)
                whole = distributed.submission(spec, earlier, reporter, connection_pool)
            yield whole, ()
        return
    offers: Sequence[Offer] = ()
    if spec.target.is_pool:
        from gpuferry.jobs.submit import pools

        offers = pools.offers(spec, earlier, reporter)
        if spec.sweep:
            from gpuferry.jobs.connections import ConnectionPool
            from gpuferry.jobs.submit import spreading

            parts = spreading.divide(spec.sweep, offers)
            if len(parts) > 1:
                with ConnectionPool() as connection_pool:
                    yield (
                        spreading.PoolSweep(spec.target, parts, earlier, reporter, connection_pool),
                        (),
                    )
                return
            offers = [offer for offer in offers if offer.spec.target == parts[0].target]
        spec = offers[0].spec
    with backends.connect(spec.target) as backend:
        backend.link.on_trouble = reporter.say
        if not spec.options.dry_run:
            backend.expect_job(spec.options)
        from gpuferry.core.model.plan import HOST, Console
        from gpuferry.jobs import terminal
        from gpuferry.jobs.submit.submission import Submission

        console = terminal.describe() if is_attached and backend.has_console else Console()
        single = Submission(backend, spec, console, reporter, earlier)
        single.probe_nodes = _probe_nodes
        # A scheduler takes longer than a round trip to start a job, and a pool's job may move.
        single.prefetches_logs = is_attached and backend.scheduler == HOST and not offers
        yield single, offers


def _probe_nodes(*arguments: Any) -> None:
    from gpuferry.jobs.submit import internal_jobs  # late, since few launches need it

    internal_jobs.probe_nodes(*arguments)
