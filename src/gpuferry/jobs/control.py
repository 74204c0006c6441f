"""Waits for, cancels and pulls a job, for both the command and the Python API.

Each function treats the parts of a sweep on a pool as one job.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.report import TrialReport
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.core.system.quantities import first_few
from gpuferry.core.system.threads import side_by_side
from gpuferry.jobs import connections, ending, follow, pool_sweeps, status
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.ending import Conclusion
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import fetching, prefetching, record, trials
from gpuferry.jobs.outputs.destinations import Pulled
from gpuferry.jobs.outputs.pull import Selection
from gpuferry.jobs.outputs.pull import pull as pull_task
from gpuferry.jobs.reporter import ConsoleReporter, Reporter, WithoutBars
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options

_Connected = Sequence[tuple[Backend, KnownJob]]


def wait(job: KnownJob, options: Options, reporter: ConsoleReporter) -> Conclusion:
    """Wait for the job to end, tell the user how it did, and fetch its outputs and record."""
    if pool_sweeps.is_all_cleaned(job):
        return ending.conclude_cleaned(job, reporter)
    if pool_sweeps.has_parts(job):
        return wait_for_parts(job, options, reporter)
    with connections.connect(job.target, reporter) as backend:
        ended = _await_end(backend.agent, job, options, reporter, notes=reporter)
        return ending.conclude(backend.agent, ended, options, reporter)


def wait_for_parts(
    sweep: KnownJob,
    options: Options,
    reporter: ConsoleReporter,
    while_waiting: Callable[[_Connected], AbstractContextManager[object]] = nullcontext,
) -> Conclusion:
    """Follow all parts of a sweep side by side, and rank their trials together."""
    with ConnectionPool() as connection_pool:
        parts = pool_sweeps.parts_of(sweep)
        hosts = [(connection_pool[part.target], part) for part in parts if not part.is_cleaned]

        def await_one(host: tuple[Backend, KnownJob]) -> KnownJob:
            backend, part = host
            notes = WithoutBars(reporter)
            notes.say = backend.link.on_trouble = lambda text: reporter.say(
                f"{part.target.name}: {text}"
            )
            with suppress(NoSuchJob):
                return _await_end(backend.agent, part, options, reporter, notes)
            return ending.as_gone(part)

        with while_waiting(hosts):
            ended = side_by_side(await_one, hosts)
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
    ranking = ending.rank(whole, rows, options, reporter) if whole.last_report.started else ()
    return Conclusion(whole, next(filter(None, statuses), 0), ranking)


def _await_end(
    agent: AgentClient, job: KnownJob, options: Options, reporter: ConsoleReporter, notes: Reporter
) -> KnownJob:
    with prefetching.in_background(agent, job, options, reporter):
        return follow.await_end(agent, job, notes if job.is_active else None)


def cancel(
    jobs: Iterable[KnownJob],
    request: str,
    reporter: Reporter,
    on_failure: Callable[[KnownJob, FerryError], None],
) -> list[KnownJob]:
    """Ask all the jobs to stop, and return those that were asked, once they have."""
    asked = []
    for part in (part for job in jobs for part in pool_sweeps.parts_of(job)):
        try:
            with backends.connect(part.target) as backend:
                backend.cancel(part.id, request)
            asked.append(part)
        except FerryError as error:
            # If one part of a sweep is gone, the others are all that there is to stop.
            if not (isinstance(error, NoSuchJob) and pool_sweeps.is_part(part)):
                on_failure(part, error)
    return list(pool_sweeps.folded([status.await_stop(part, reporter.say) for part in asked]))


def pull(job: KnownJob, to: str | None, globs: Sequence[str], reporter: ConsoleReporter) -> Pulled:
    """Fetch outputs without a limit, replacing damaged copies, and the record of an ended job."""
    if pool_sweeps.is_all_cleaned(job):
        record.require_on_host(job)
    metric, pulls, rows = trials.metric_of(job.report, None), [], list[TrialReport]()
    parts, selection = pool_sweeps.parts_of(job), Selection(to, globs, verifies=True)
    for part in parts:
        try:
            record.require_on_host(part)
            with connections.connect(part.target, reporter) as backend:
                pulls.append(fetching.fetch(backend.agent, part, reporter, selection))
                ending.describe_pull(pulls[-1], part, reporter)
                record.try_to_fetch(backend.agent, part, reporter)
                rows += trials.fetch(backend.agent, part.id, metric) if part.is_sweep else []
        except NoSuchJob:
            if part is parts[-1] and not pulls:
                raise
            reporter.warn(f"the trials on {part.target.name} are not there to fetch")
            rows += saved.trials if (saved := record.load(part.id)) else ()
    whole, *others = pulls
    for other in others:
        whole.absorb(other)
    trials.keep_beside_outputs(trials.ranked(rows, metric), metric, whole.folder, reporter)
    return whole


def pull_attempt(
    job: KnownJob, number: int, to: str | None, globs: Sequence[str], reporter: ConsoleReporter
) -> Pulled:
    """Fetch the files of an earlier attempt that a retry has replaced."""
    record.require_on_host(job)
    with connections.connect(job.target, reporter) as backend:
        kept = [n for report in backend.status([job.id]) for n in report.kept_attempts]
        if number not in kept:
            hint = f"--attempt {kept[-1]}" if kept else f"ferry pull {job.id}"
            raise FerryError(f"no replaced file of attempt {number} of job {job.id} is kept", hint)
        task = (f"{job.id}:attempt-{number}", f"attempt-{number}")
        pulled = pull_task(backend.agent, job, reporter, Selection(to, globs), task)
    ending.describe_pull(pulled, job, reporter)
    return pulled


def require_all_fetched(pulled: Pulled, job: KnownJob) -> None:
    """Raise if a pull that the user asked for has missed files of a job that has ended."""
    if pulled.missed:
        raise FerryError(
            f"could not fetch {first_few(pulled.missed)}",
            f"--to a folder on another disk, or ferry shell {job.id} to rename or chmod them",
        )
