"""Fetching the outputs of any kind of job."""

from collections.abc import Sequence

from gpuferry.jobs import pull, trials
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.pull import Pulled
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import Link


def fetch(
    link: Link,
    job: KnownJob,
    reporter: Reporter,
    *,
    to: str | None = None,
    globs: Sequence[str] = (),
    limit_bytes: int | None = None,
) -> Pulled:
    if job.is_distributed:
        from gpuferry.jobs.distributed import reach

        return reach.pull_all(link, job, reporter, to=to, globs=globs, limit_bytes=limit_bytes)
    pull_it = trials.pull_all if job.is_sweep else pull.pull
    return pull_it(link, job, reporter, to=to, globs=globs, limit_bytes=limit_bytes)
