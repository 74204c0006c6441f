"""Builds the reports on jobs and trials that the client asks for."""

from __future__ import annotations

from gpuferry.agent.env import environments
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.store import earlier_attempts, writes
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.samples import ResourceHistory
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.core.system.records import Json


def report(job: Job, controller: JobController) -> Json:
    """Return the job's `JobReport`, ready to send."""
    plan, status = job.plan, controller.status(job)
    environment = environments.recorded(job) or environments.Environment(python="")
    attempt = job.task.last_attempt()
    stall = attempt.stall() if status.state == State.RUNNING else None
    found = JobReport(
        **status._asdict(),
        id=job.id,
        name=plan.name,
        target=plan.target,
        command=plan.spec["command"],
        submitted=plan.submitted,
        parameters=dict(plan.parameters) or None,
        project=plan.spec.get("project"),
        commit=plan.spec.get("commit"),
        dirty=plan.spec.get("dirty"),
        grace_s=plan.grace_s,
        shares=plan.gpus.shares,
        attempt=attempt.number,
        stale=status.is_active and controller.is_status_stale(job),
        folder=str(job.task.work),
        python=environment.python_version,
        interpreter=environment.python or None,
        packages=environment.packages,
        conda_packages=environment.conda_packages,
        modules=environment.modules,
        usage=ResourceHistory(job.task).summary(),
        cut_short=[] if status.is_active else writes.cut_short(job.task),
        wrote_elsewhere=[] if status.is_active else writes.elsewhere(job.task),
        log_gap=job.task.has_gap_in_logs(),
        after=plan.after,
        kept_attempts=earlier_attempts.numbers(job) if attempt.number > 1 else (),
        notification=_notification(job) if plan.notifies else None,
        stalled_since=stall.since if stall else None,
        stalled_task=stall.task if stall else None,
    )._replace(**controller.details(job))
    job.require()  # it may have been cleaned while it was read
    return found._asdict()


def _notification(job: Job) -> str | None:
    from gpuferry.agent.store import notifying

    return notifying.outcome(job)


def trials(sweep: Job, controller: JobController, with_metrics: bool) -> list[Json]:
    """Return a `TrialReport` on each trial of the sweep, ready to send."""
    from gpuferry.agent.store import metrics

    rows = []
    for trial in sweep.trials():
        status = controller.status(trial)
        figures = metrics.final_values(trial) if with_metrics and status.started else {}
        about = {"id": trial.id, "parameters": trial.plan.parameters, "metrics": figures}
        rows.append({**status._asdict(), **about})
    return rows
