"""Looks jobs up, and learns how they stand: from their records here, or from their hosts."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.metric import Metric
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.quantities import format_duration
from gpuferry.jobs import connections, failover, index, migration
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.plan.config import Target, UserConfig

_UNCONFIRMED_LASTS_S = 24 * 3600  # until then, the job's upload may still be under way
_STOPPING_S = 30  # how long to wait for a stop, beyond the job's grace period
_SLOW_STOP_S = 3


def find(reference: str, reporter: Reporter, target: Target | None = None) -> KnownJob:
    """Return the job that `reference` names, from the index or else from `target` if given."""
    if target:
        cleaned = [j for j in index.each_cleaned() if (j.pool or j.target).place == target.place]
        there = list(discover(target, reporter))
        # A sweep goes by the id of its first part, which may be on another host.
        elsewhere = {index.whole_id(job.id) for job in there} - {job.id for job in there}
        job = index.find(reference, [*there, *index.each(elsewhere), *cleaned], reporter.say)
    else:
        job = migration.try_to_settle(index.find(reference, say=reporter.say), reporter)
    if job.pool and job.report is None and "." not in job.id:
        # Only its report shows whether this is the first of several parts of a sweep.
        with connections.connect(job.target, reporter) as backend:
            for report in backend.status([job.id]):
                job = index.update(job, report)
    return job


def refresh(jobs: Sequence[KnownJob], reporter: Reporter) -> list[KnownJob]:
    """Return the jobs as they stand now, without those of which nothing is known.

    Hosts are asked side by side. One that does not answer leaves its jobs as they were, but stale.
    """
    settled = (record.as_recorded(migration.try_to_settle(job, reporter)) for job in jobs)
    jobs = list({job.id: job for job in settled}.values())
    by_host: dict[tuple[str, str], list[KnownJob]] = {}
    for job in jobs:
        if job.is_active:
            by_host.setdefault(job.target.place, []).append(job)
    with ThreadPoolExecutor(max(len(by_host), 1)) as pool:
        answers = pool.map(lambda group: _ask(group, reporter), by_host.values())
        fresh = {job.id: job for group in answers for job in group}
    return [current for job in jobs if (current := fresh.get(job.id, job)).report]


def trials_of(
    parts: Sequence[KnownJob],
    metric: Metric | None,
    agent_of: Callable[[KnownJob], AgentClient],
    reporter: Reporter,
) -> list[TrialReport]:
    """Return the ranked trials of a sweep's parts, each from its record or else from its host."""
    rows: list[TrialReport] = []
    for part in filter(lambda part: part.is_sweep, parts):
        if saved := record.load(part.id):
            rows += saved.trials
        elif part.last_report.stale:
            reporter.warn(f"the trials on {part.target.name} are not listed")
        elif not part.is_cleaned:
            try:
                rows += trials.fetch(agent_of(part), part.id, metric)
            except (LinkLost, NoSuchJob) as error:
                reporter.warn(f"the trials on {part.target.name} are not listed: {error.message}")
    return trials.ranked(rows, metric)


def discover(target: Target, reporter: Reporter) -> Iterator[KnownJob]:
    """Yield every job of the user's on a target, in no order, and add it to the index."""
    for job in _discover(target, reporter):
        # A job that has moved is left out, since its successor stands for it.
        if migration.try_to_settle(job, reporter).id == job.id:
            yield job


def _discover(target: Target, reporter: Reporter) -> Iterator[KnownJob]:
    hosts = {host.address: host for host in UserConfig().members(target)}
    if not target.is_pool:
        with backends.connect(target) as backend:
            for report in backend.every_status():
                yield adopt(report, hosts[target.address], None)
        return
    answers = connections.query_all(
        list(hosts.values()), lambda backend, _: list(backend.every_status())
    )
    by_id: dict[str, tuple[JobReport, Target]] = {}
    for address, reports in connections.answered(answers, reporter.warn).items():
        for report in reports:
            # Hosts that share a home all report the same job; prefer the host that runs it.
            if report.id not in by_id or address in report.hosts[:1]:
                by_id[report.id] = report, hosts[address]
    for report, host in by_id.values():
        yield adopt(report, host, target)


def adopt(report: JobReport, host: Target, pool: Target | None) -> KnownJob:
    """Put a host's report in the index, also if the job was sent from another computer."""
    new = KnownJob(
        report.id, report.submitted, host, pool=pool if report.nodes or report.parts else None
    )
    return index.add(new, report)._replace(target=host)


def await_stop(job: KnownJob, say: Callable[[str], None] = lambda _: None) -> KnownJob:
    """Return the job once it has ended, or as it is if that takes longer than it should."""
    began, delay_s, has_explained = time.monotonic(), 0.02, False
    with backends.connect(job.target) as backend:
        while reports := backend.status([job.id]):
            job = index.update(job, reports[0])
            grace_s, waited_s = reports[0].grace_s, time.monotonic() - began
            if not job.is_active or waited_s > grace_s + _STOPPING_S:
                break
            if _SLOW_STOP_S < waited_s < grace_s and not has_explained:
                has_explained = True
                allowed = format_duration(grace_s)
                say(f"job {job.id} has {allowed} to save its work; cancel --kill ends it at once")
            time.sleep(delay_s)
            delay_s = min(delay_s * 1.5, 0.5)
    # `clean` may have removed the job before a poll saw it end, but has then saved its record.
    return record.as_recorded(job) if job.is_active else job


def _ask(jobs: list[KnownJob], reporter: Reporter) -> list[KnownJob]:
    try:
        with backends.connect(jobs[0].target) as backend:
            return ask(backend, jobs)
    except FerryError as error:
        reporter.warn(f"{error.message}; showing the last known state")
        return [_without_its_host(job) for job in jobs if job.report]


def ask(backend: Backend, jobs: Sequence[KnownJob]) -> list[KnownJob]:
    """Refresh jobs that are all on one host. A job whose folder is gone reads as lost."""
    reports = {report.id: report for report in backend.status([job.id for job in jobs])}
    answered = []
    for job in jobs:
        if job.id in reports:
            answered.append(index.update(job, reports[job.id]))
        elif job.report:
            answered.append(job.lost_if_active())
        elif "." not in job.id and time.time() - job.submitted > _UNCONFIRMED_LASTS_S:
            index.forget(job.id)
    return answered


def _without_its_host(job: KnownJob) -> KnownJob:
    if job.pool and (heard := failover.from_the_others(job)):
        return heard
    return job._replace(report=job.last_report._replace(stale=True))
