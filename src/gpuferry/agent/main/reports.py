"""A job's state as the client gets it."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, Sequence

from gpuferry.agent.env import environments
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.store import writes
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.samples import Series
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.records import Json


def report(job: Job, controller: JobController) -> Json:
    plan, status = job.plan, controller.status(job)
    environment = environments.recorded(job)
    found = {
        **status._asdict(),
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
        "stale": status.is_active and controller.is_unheard_of(job),
        "parameters": dict(plan.parameters) or None,
        "usage": Series(job.task).summary(),
        "shares": plan.gpus.shares,
        "grace_s": plan.grace_s,
        **{key: plan.spec.get(key) for key in ("project", "commit", "dirty")},
        "cut_short": [] if status.is_active else writes.cut_short(job.task),
        "wrote_elsewhere": [] if status.is_active else writes.elsewhere(job.task),
        "log_gap": job.task.has_gap_in_logs(),
        **controller.details(job),
    }
    job.require()
    return found


def reports(jobs: Sequence[Job], controller_of: Callable[[Job], JobController]) -> list[Json]:
    """Without those that are cleaned meanwhile."""
    found = []
    for job in jobs:
        with suppress(NoSuchJob):
            found.append(report(job, controller_of(job)))
    return found


def trials(sweep: Job, controller: JobController, with_metrics: bool) -> list[Json]:
    """A short report on each."""
    from gpuferry.agent.store import metrics

    rows = []
    for trial in sweep.trials():
        status = controller.status(trial)
        figures = metrics.read(trial) if with_metrics and status.started else {}
        about = {"id": trial.id, "parameters": trial.plan.parameters, "metrics": figures}
        rows.append({**status._asdict(), **about})
    return rows
