"""Fetches the outputs of any kind of job: a single one, a sweep, or a distributed job."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.failover import pool_hosts
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import destinations, pull, trials
from gpuferry.jobs.outputs.destinations import Pulled
from gpuferry.jobs.outputs.pull import Pull, Selection
from gpuferry.jobs.reporter import Reporter, WithoutBars
from gpuferry.link.client import AgentClient


def fetch(agent: AgentClient, job: KnownJob, reporter: Reporter, selection: Selection) -> Pulled:
    # Only the report tells the job's kind, and a full disk here may have kept it from being saved.
    if job.report is None:
        job = job._replace(report=next(iter(agent.status([job.id])), None))
    if job.is_distributed:
        return _pull_tasks(agent, job, reporter, selection)
    return (_pull_trials if job.is_sweep else pull.pull)(agent, job, reporter, selection)


def _pull_tasks(
    agent: AgentClient, job: KnownJob, reporter: Reporter, selection: Selection
) -> Pulled:
    """Fetch the chief's outputs, and each other task's into a folder with its name."""
    whole, limit_bytes = pull.pull(agent, job, reporter, selection), selection.limit_bytes
    # A host that a report names is asked only if it is one of the user's own.
    hosts = {host.address: host for host in pool_hosts(job) if host != job.target}
    tasks = []  # each with the name of its folder
    for report in agent.status([job.id]):
        tasks += [(task, task.id.rpartition(":")[2]) for task in report.tasks or ()]
        tasks += [
            (task, f"{task.id.rpartition(':')[2]}-on-{task.host}")
            for task in report.former_tasks or ()
        ]
    failures = []
    with ConnectionPool() as connection_pool:
        for task, folder in tasks:
            if not task.has_own_outputs:
                continue
            left = limit_bytes and max(limit_bytes - sum(whole.files.values()), 1)
            rest = selection._replace(limit_bytes=left)
            own = [connection_pool[hosts[task.host]].agent] if task.host in hosts else []
            problems = []
            for source in (*own, agent):  # with a shared home, the job's own host has them too
                try:
                    part = pull.pull(source, job, reporter, rest, (task.id, folder))
                except FerryError as error:
                    problems.append(error)
                else:
                    whole.absorb(part)
                    break
            else:
                whole.skipped[f"the outputs of {folder}"] = problems[0].message
                # Outputs that went with a lost node or folder are gone. Missing others is an error.
                if task.state != State.LOST and not isinstance(problems[0], NoSuchJob):
                    failures.append(f"the outputs of {folder}: {problems[0].message}")
    if failures:
        raise FerryError(f"could not fetch {'; '.join(failures)}", f"ferry pull {job.id}")
    return whole


def main_pulls(
    agent: AgentClient, job: KnownJob, reporter: Reporter, selection: Selection
) -> list[Pull]:
    """List the outputs of a job, of its chief, or of each of a sweep's trials that has started."""
    if not job.is_sweep:
        return [Pull(agent, job, reporter, selection)]
    ids, to = [trial.id for trial in trials.fetch(agent, job.id) if trial.started], selection.to

    def list_outputs(trial_id: str) -> Pull:
        own = selection._replace(to=to and str(Path(to, trial_id.partition(".")[2])))
        return Pull(agent, job._replace(id=trial_id), WithoutBars(reporter), own)

    with ThreadPoolExecutor(trials.CALLS_AT_ONCE) as workers:
        return list(workers.map(list_outputs, ids))


def _pull_trials(
    agent: AgentClient, sweep: KnownJob, reporter: Reporter, selection: Selection
) -> Pulled:
    """Fetch each trial's outputs to a folder with its number. The limit is for all together."""
    pulls, to = main_pulls(agent, sweep, reporter, selection), selection.to
    pull.drop_files_over_limit(pulls, selection.limit_bytes)
    whole = Pulled(Path(to).resolve() if to else destinations.own_folder(sweep))
    with ThreadPoolExecutor(trials.CALLS_AT_ONCE) as workers:
        for part in workers.map(Pull.run, pulls):
            whole.absorb(part)
    return whole
