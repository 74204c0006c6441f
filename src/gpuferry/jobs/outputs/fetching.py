"""Fetching the outputs of any kind of job."""

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.failover import _hosts
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import pull, trials
from gpuferry.jobs.outputs.pull import Pulled, Selection
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient


def fetch(agent: AgentClient, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    if job.is_distributed:
        return pull_tasks(agent, job, reporter, selection)
    return (trials.pull_all if job.is_sweep else pull.pull)(agent, job, reporter, selection)


def pull_tasks(
    agent: AgentClient, job: KnownJob, reporter: Reporter, selection: Selection
) -> Pulled:
    """The chief's outputs, and each other task's in a folder with its name."""
    whole, limit_bytes = pull.pull(agent, job, reporter, selection), selection.limit_bytes
    # A host's word decides only which of the user's own hosts is asked.
    hosts = {host.address: host for host in _hosts(job) if host != job.target}
    tasks = []  # each with the name of its folder
    for report in agent.status([job.id]):
        tasks += [(task, task.id.rpartition(":")[2]) for task in report.tasks or ()]
        tasks += [
            (task, f"{task.id.rpartition(':')[2]}-on-{task.host}")
            for task in report.former_tasks or ()
        ]
    with ConnectionPool() as board:
        for task, folder in tasks:
            if not task.has_own_outputs:
                continue
            left = limit_bytes and max(limit_bytes - sum(whole.files.values()), 1)
            rest = selection._replace(limit_bytes=left)
            own = [board[hosts[task.host]].agent] if task.host in hosts else []
            problems = []
            for source in (*own, agent):  # the last has them too, if the home is shared
                try:
                    part = pull.pull(source, job, reporter, rest, (task.id, folder))
                except FerryError as error:
                    problems.append(error.message)
                else:
                    whole.absorb(part)
                    break
            else:
                whole.skipped[f"the outputs of {folder}"] = problems[0]
    return whole
