"""Waits for, cancels and pulls a job, for both the command and the Python API.

Each function treats the parts of a sweep on a pool as one job.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from gpuferry.backends.base import Backend
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.core.system.quantities import first_few
from gpuferry.core.system.threads import map_in_threads
from gpuferry.jobs import connections, ending, failover, follow, pool_sweeps, status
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
        return ending.conclude_cleaned(job, options, reporter)
    if pool_sweeps.has_parts(job):
        return wait_for_parts(job, options, reporter)
    job = failover.by_any_host(job)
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
    with ConnectionPool() as hosts:
        parts = pool_sweeps.parts_of(sweep)
        connected = [(hosts[part.target], part) for part in parts if not part.is_cleaned]

        def agent_of(part: KnownJob) -> AgentClient:
            return hosts[part.target].agent

        with while_waiting(connected):
            # Fail now if a host is out of reach, and not once the other parts have ended.
            map_in_threads(lambda backend: backend.agent.now(), [host for host, _ in connected])
            ended = map_in_threads(partial(_await_part, agent_of, options, reporter), parts)
        whole = pool_sweeps.whole(ended)
        ending.tell_outcome(connected[0][0].agent, whole, reporter)
        statuses = [whole.last_report.exit_status]
        for part in ended:
            if not part.is_cleaned:
                statuses.append(ending.collect(agent_of(part), part, options, reporter))
        ranking = ending.rank(ended, agent_of, options, reporter)
    return Conclusion(whole, next(filter(None, statuses), 0), ranking)


def _await_part(
    agent_of: Callable[[KnownJob], AgentClient],
    options: Options,
    reporter: ConsoleReporter,
    part: KnownJob,
) -> KnownJob:
    """Return one host's part of a sweep once it has ended. Its messages name the host."""
    if not part.is_cleaned:
        agent, notes = agent_of(part), WithoutBars(reporter)
        notes.say = lambda text: reporter.say(f"{part.target.name}: {text}")
        agent.link.on_trouble = notes.say
        with suppress(NoSuchJob):
            return _await_end(agent, part, options, reporter, notes)
    reporter.say(f"{part.target.name} no longer has its trials, so nothing is fetched from there")
    return ending.as_gone(part)


def _await_end(
    agent: AgentClient, job: KnownJob, options: Options, reporter: ConsoleReporter, notes: Reporter
) -> KnownJob:
    with prefetching.in_background(agent, job, options, reporter):
        return follow.await_end(agent, job, notes if job.is_active else None)


def ask_to_stop(
    job: KnownJob, request: str, reporter: Reporter
) -> tuple[list[KnownJob], list[FerryError]]:
    """Send a stop request to each part of the job. Return the parts that got it, and the errors."""

    def ask(part: KnownJob) -> KnownJob | None:
        if part.is_cleaned:
            record.require_report(part)
            return None
        reached = failover.by_any_host(part)
        with connections.connect(reached.target, reporter) as backend:
            backend.cancel(reached.id, request)
        return reached

    answers, failures = pool_sweeps.try_each_part(job, ask)
    if asked := list(filter(None, answers)):  # a part that is gone has nothing left to stop
        failures = [error for error in failures if not isinstance(error, NoSuchJob)]
    return asked, failures


def await_stop(job: KnownJob, asked: Iterable[KnownJob], reporter: Reporter) -> KnownJob:
    """Return the job once the parts that were asked have stopped, or have taken too long."""
    stopped = {part.id: status.await_stop(part, reporter.say) for part in asked}
    parts = (ending.as_gone(p) if p.is_cleaned else p for p in pool_sweeps.parts_of(job))
    return pool_sweeps.whole([stopped.get(part.id, part) for part in parts])


def pull(job: KnownJob, to: str | None, globs: Sequence[str], reporter: ConsoleReporter) -> Pulled:
    """Fetch outputs of any size, replacing damaged copies. Also fetch an ended job's record."""
    selection, parts = Selection(to, globs, verifies=True), pool_sweeps.parts_of(job)
    with ConnectionPool() as hosts:
        pulls, failures = pool_sweeps.try_each_part(
            job, partial(_pull_part, hosts, selection, reporter)
        )
        if not_gone := [error for error in failures if not isinstance(error, NoSuchJob)]:
            raise not_gone[0]
        if not pulls:
            raise failures[0]
        for failure in failures:
            reporter.warn(f"some trials are not there to fetch: {failure.message}")
        metric = trials.metric_of(job.report, None)
        ranking = status.trials_of(parts, metric, lambda part: hosts[part.target].agent, reporter)
    whole, *others = pulls
    for other in others:
        whole.absorb(other)
    trials.keep_beside_outputs(pool_sweeps.whole(parts), ranking, metric, whole.folder, reporter)
    return whole


def _pull_part(
    hosts: ConnectionPool, selection: Selection, reporter: ConsoleReporter, part: KnownJob
) -> Pulled:
    record.require_on_host(part)
    part = failover.by_any_host(part)
    agent = hosts[part.target].agent
    agent.link.on_trouble = reporter.say
    pulled = fetching.fetch(agent, part, reporter, selection)
    ending.describe_pull(pulled, part, reporter)
    record.try_to_fetch(agent, part, reporter)
    return pulled


def pull_attempt(
    job: KnownJob, number: int, to: str | None, globs: Sequence[str], reporter: ConsoleReporter
) -> Pulled:
    """Fetch the files of an earlier attempt that a retry has replaced."""
    record.require_on_host(job)
    job = failover.by_any_host(job)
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
