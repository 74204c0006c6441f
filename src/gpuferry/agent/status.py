"""A job's state as the client gets it."""

from __future__ import annotations

from gpuferry.agent import environments
from gpuferry.agent.custody import Custody
from gpuferry.agent.jobs import Job
from gpuferry.agent.records import Json
from gpuferry.agent.samples import Series


def report(job: Job, custody: Custody) -> Json:
    plan, state = job.plan, custody.state(job)
    environment = environments.recorded(job)
    return {
        **state._asdict(),
        "id": job.id,
        "name": plan.name,
        "target": plan.target,
        "command": plan.spec["command"],
        "submitted": plan.submitted,
        "attempt": job.task.last_attempt().number,
        "folder": str(job.task.work),
        "python": environment and environment.python_version,
        "packages": environment.packages if environment else [],
        "conda_packages": environment.conda_packages if environment else [],
        "modules": environment.modules if environment else [],
        "stale": state.is_active and custody.is_unheard_of(job),
        "parameters": dict(plan.parameters) or None,
        "usage": Series(job.task).summary(),
        "shares": plan.gpus.shares,
        **custody.details(job),
    }


def trials(sweep: Job, custody: Custody, with_metrics: bool) -> list[Json]:
    """A short report on each."""
    from gpuferry.agent import metrics

    rows = []
    for trial in sweep.trials():
        state = custody.state(trial)
        figures = metrics.read(trial) if with_metrics and state.started else {}
        about = {"id": trial.id, "parameters": trial.plan.parameters, "metrics": figures}
        rows.append({**state._asdict(), **about})
    return rows
