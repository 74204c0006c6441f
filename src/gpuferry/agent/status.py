"""A job's state as the client gets it."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, Sequence

from gpuferry.agent import environments, writes
from gpuferry.agent.custody import Custody
from gpuferry.agent.errors import NoSuchJob
from gpuferry.agent.jobs import Job
from gpuferry.agent.records import Json
from gpuferry.agent.samples import Series


def report(job: Job, custody: Custody) -> Json:
    plan, state = job.plan, custody.state(job)
    environment = environments.recorded(job)
    found = {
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
        "grace_s": plan.grace_s,
        **{key: plan.spec.get(key) for key in ("project", "commit", "dirty")},
        "cut_short": [] if state.is_active else writes.cut_short(job.task),
        "wrote_elsewhere": [] if state.is_active else writes.elsewhere(job.task),
        "log_gap": job.task.has_gap_in_logs(),
        **custody.details(job),
    }
    job.require()
    return found


def reports(jobs: Sequence[Job], custody_of: Callable[[Job], Custody]) -> list[Json]:
    """Without those that are cleaned meanwhile."""
    found = []
    for job in jobs:
        with suppress(NoSuchJob):
            found.append(report(job, custody_of(job)))
    return found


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
