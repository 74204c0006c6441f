"""Fetching the outputs of any kind of job."""

from gpuferry.jobs import pull, trials
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.pull import Pulled, Selection
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import Link


def fetch(link: Link, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    if job.is_distributed:
        from gpuferry.jobs.distributed import reach

        return reach.pull_all(link, job, reporter, selection)
    return (trials.pull_all if job.is_sweep else pull.pull)(link, job, reporter, selection)
