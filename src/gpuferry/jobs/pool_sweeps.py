"""Shows a sweep that runs on several hosts of a pool as one.

Each host has a part, an ordinary sweep that runs some rows of the common table. So the parts need
neither each other nor the client. The first has the sweep's id, and the others that id and `pK`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpuferry.core.model.state import FAILED_STATES, State
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob

# The state of the whole is the first of these that a part is in.
_PRECEDENCE = (State.RUNNING, State.PREPARING, State.QUEUED, *FAILED_STATES, State.CANCELLED)


def parts_of(job: KnownJob) -> list[KnownJob]:
    """Return the parts that this job stands for. Any other job is its own only part."""
    ids = job.report.parts if job.report else ()
    if not ids or job.id != ids[0]:
        return [job]
    others = (index.load(part) or index.load(part, cleaned=True) for part in ids[1:])
    return [job, *filter(None, others)]


def whole(parts: Sequence[KnownJob]) -> KnownJob:
    """Return the first part, with a report on them all."""
    reports = [part.report for part in parts if part.report]
    if len(reports) < 2:
        return parts[0]
    telling = next((r for state in _PRECEDENCE for r in reports if r.state == state), reports[0])
    tally = sum((Counter(report.trials or {}) for report in reports), Counter[str]())
    failed = sum(tally[state] for state in FAILED_STATES)
    has_failed_trials = failed and telling.state == State.FAILED
    merged = reports[0]._replace(
        state=telling.state,
        exit_code=telling.exit_code,
        reason=f"{failed} of {tally.total()} trials failed"
        if has_failed_trials
        else telling.reason,
        hint=telling.hint and telling.hint.replace(telling.id, parts[0].id),
        target=(parts[0].pool or parts[0].target).name,
        hosts=[host for report in reports for host in report.hosts],
        trials=dict(sorted(tally.items(), reverse=True)),
        started=min(filter(None, (report.started for report in reports)), default=None),
        ended=None if telling.is_active else max(report.ended or 0 for report in reports),
        stale=any(report.stale for report in reports),
    )
    return parts[0]._replace(report=merged, is_cleaned=all(part.is_cleaned for part in parts))


def folded(jobs: Iterable[KnownJob]) -> Iterator[KnownJob]:
    """Yield the jobs, with one for all parts of a sweep. The index must be up to date."""
    for job in jobs:
        first = index.whole_id(job.id)
        if first == job.id:
            yield whole(parts_of(job))
        elif not index.load(first):
            yield job
