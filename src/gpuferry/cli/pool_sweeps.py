"""Follows all parts of a sweep on a pool to their end, and ranks their trials together."""

from contextlib import nullcontext, suppress

from gpuferry.cli import results
from gpuferry.cli.attended import Detached, say_detached, signals_go_to
from gpuferry.cli.output import reporter
from gpuferry.core.model.report import TrialReport
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.threads import side_by_side
from gpuferry.jobs import ending, follow, pool_sweeps
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import prefetching, trials
from gpuferry.jobs.reporter import WithoutBars
from gpuferry.plan.options import Options


def attend_parts(sweep: KnownJob, options: Options) -> int:
    """Follow the sweep as `run` does, and return ferry's exit status."""
    try:
        return await_parts(sweep, options, shows_table=True, takes_signals=True)[1]
    except Detached as leaving:
        say_detached(sweep)
        return leaving.exit_status


def await_parts(
    sweep: KnownJob, options: Options, *, shows_table: bool, takes_signals: bool = False
) -> tuple[KnownJob, int]:
    """Return the whole sweep once it has ended, and ferry's exit status."""
    with ConnectionPool() as connection_pool:
        parts = pool_sweeps.parts_of(sweep)
        hosts = [(connection_pool[part.target], part) for part in parts if not part.is_cleaned]

        def await_one(place: int) -> KnownJob:
            backend, part = hosts[place]
            of_host = WithoutBars(reporter)
            of_host.say = backend.link.on_trouble = lambda text: reporter.say(
                f"{part.target.name}: {text}"
            )
            with (
                suppress(NoSuchJob),
                prefetching.in_background(backend.agent, part, options, reporter),
            ):
                return follow.await_end(backend.agent, part, of_host if part.is_active else None)
            return ending.as_gone(part)

        with signals_go_to(hosts) if takes_signals else nullcontext():
            ended = side_by_side(await_one, range(len(hosts)))
        by_id = {part.id: part for part in (*map(ending.as_gone, parts), *ended)}
        whole = pool_sweeps.whole(list(by_id.values()))
        ending.tell_outcome(hosts[0][0].agent, whole, reporter)
        metric = trials.metric_of(sweep.report, options.metric)
        statuses, rows = [whole.last_report.exit_status], list[TrialReport]()
        for (backend, _), part in zip(hosts, ended, strict=True):
            if not part.is_cleaned:
                statuses.append(ending.collect(backend.agent, part, options, reporter))
                with suppress(NoSuchJob):
                    rows += trials.fetch(backend.agent, part.id, metric)
    if whole.last_report.started and rows:
        results.rank(whole, rows, options, shows_table=shows_table)
    return whole, next(filter(None, statuses), 0)
