"""Fetching the outputs of any kind of job."""

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.failover import _hosts
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import pull, trials
from gpuferry.jobs.outputs.pull import Pulled, Selection
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import Link


def fetch(link: Link, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    if job.is_distributed:
        return pull_tasks(link, job, reporter, selection)
    return (trials.pull_all if job.is_sweep else pull.pull)(link, job, reporter, selection)


def pull_tasks(link: Link, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    """The chief's outputs, and each other task's in a folder with its name."""
    whole, limit_bytes = pull.pull(link, job, reporter, selection), selection.limit_bytes
    # A host's word decides only which of the user's own hosts is asked.
    hosts = {host.address: host for host in _hosts(job) if host != job.target}
    tasks = [
        {**task, "folder": task["id"].rpartition(":")[2] + f"-on-{task['host']}" * is_former}
        for report in link.call("status", ids=[job.id])
        for is_former, key in enumerate(("tasks", "former_tasks"))
        for task in report.get(key, ())
        if task["has_own_outputs"]
    ]
    with ConnectionPool() as board:
        for task in tasks:
            left = limit_bytes and max(limit_bytes - sum(whole.files.values()), 1)
            rest = selection._replace(limit_bytes=left)
            own = [board[hosts[task["host"]]].storage] if task["host"] in hosts else []
            problems = []
            for source in (*own, link):  # the last has them too, if the home is shared
                try:
                    part = pull.pull(source, job, reporter, rest, (task["id"], task["folder"]))
                except FerryError as error:
                    problems.append(error.message)
                else:
                    whole.absorb(part)
                    break
            else:
                whole.skipped[f"the outputs of {task['folder']}"] = problems[0]
    return whole
