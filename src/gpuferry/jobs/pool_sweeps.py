"""Shows a sweep that runs on several hosts of a pool as one.

Each host has a part, an ordinary sweep that runs some rows of the common table. So the parts need
neither each other nor the client. The first has the sweep's id, and the others that id and `pK`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from gpuferry.core.model.state import FAILED_STATES, State
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob

_Result = TypeVar("_Result")

# The state of the whole is the first of these that a part is in.
_PRECEDENCE = (State.RUNNING, State.PREPARING, State.QUEUED, *FAILED_STATES, State.CANCELLED)
_HINT_ON_GAP = "ferry ls --on POOL finds them, if they were sent"


def has_parts(job: KnownJob) -> bool:
    """Say whether the job stands for a whole sweep on several hosts."""
    return bool(job.report and job.report.parts[1:] and job.id == job.report.parts[0])


def parts_of(job: KnownJob) -> list[KnownJob]:
    """Return the known parts that this job stands for. Any other job is its own only part."""
    ids = job.last_report.parts[1:] if has_parts(job) else ()
    return [job, *filter(None, map(_load, ids))]


def is_all_cleaned(job: KnownJob) -> bool:
    return all(part.is_cleaned for part in parts_of(job))


def all_parts_of(job: KnownJob) -> list[KnownJob]:
    """Return the parts that this job stands for, and raise unless all are known."""
    if gap := _gap(parts := parts_of(job)):
        raise FerryError(f"sweep {job.id}: {gap}", _HINT_ON_GAP)
    return parts


def try_each_part(
    job: KnownJob, action: Callable[[KnownJob], _Result]
) -> tuple[list[_Result], list[FerryError]]:
    """Call `action` on each part, also after one fails. Return the results and the errors.

    Parts whose hosts this computer does not know count as one more error.
    """
    results, errors = [], []
    for part in (parts := parts_of(job)):
        try:
            results.append(action(part))
        except FerryError as error:
            errors.append(error)
    if has_parts(job) and len(parts) < len(job.last_report.parts):
        errors.append(FerryError(f"sweep {job.id}: {_gap(parts)}", _HINT_ON_GAP))
    return results, errors


def _load(part_id: str) -> KnownJob | None:
    return index.load(part_id) or index.load(part_id, cleaned=True)


def _gap(parts: Sequence[KnownJob]) -> str | None:
    count = len(parts[0].last_report.parts) if has_parts(parts[0]) else 0
    missing = count - sum(bool(part.report) for part in parts)
    return f"nothing is known here of {missing} of its {count} parts" if missing > 0 else None


def whole(parts: Sequence[KnownJob]) -> KnownJob:
    """Return the first part, with a report that merges those of all parts."""
    if not has_parts(parts[0]):
        return parts[0]
    reports = [part.report for part in parts if part.report]
    telling = next((r for state in _PRECEDENCE for r in reports if r.state == state), reports[0])
    if (gap := _gap(parts)) and telling.state == State.SUCCEEDED:
        telling = telling._replace(state=State.LOST, exit_code=None, reason=gap, hint=_HINT_ON_GAP)
    elif any(part.is_cleaned for part in parts):
        telling = telling._replace(hint=None)  # such a sweep cannot run again as a whole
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
        # "not sent" sorts before "sent".
        notification=min(filter(None, (report.notification for report in reports)), default=None),
        stale=any(report.stale for report in reports),
    )
    return parts[0]._replace(report=merged, is_cleaned=all(part.is_cleaned for part in parts))


def folded(
    jobs: Iterable[KnownJob], mark: Callable[[KnownJob], KnownJob] = lambda part: part
) -> Iterator[KnownJob]:
    """Yield the jobs, with the parts of each sweep on a pool merged into one job.

    Parts are read from the index. `mark` can bring each job and each part up to date.
    """
    shown: set[str] = set()
    for job in jobs:
        first = job if (whole_id := index.whole_id(job.id)) == job.id else _load(whole_id)
        if not (first and has_parts(first)):
            yield mark(job)
        elif first.id not in shown:
            shown.add(first.id)
            yield whole(list(map(mark, parts_of(first))))
