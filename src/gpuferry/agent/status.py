"""A job's state as the client gets it. Asking also mends a job whose supervisor has died."""

from __future__ import annotations

import time

from gpuferry.agent import environments
from gpuferry.agent.errors import DISK_FULL
from gpuferry.agent.jobs import Attempt, Job, Outcome, State
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.naming import host_name
from gpuferry.agent.processes import Process
from gpuferry.agent.records import Json

_REVIVAL_S = 2


def report(job: Job, launcher: Launcher) -> Json:
    plan, state = job.plan, current_state(job, launcher)
    environment = environments.recorded(job)
    return {
        **state._asdict(),
        "id": job.id,
        "name": plan.name,
        "target": plan.target,
        "hosts": [plan.host],
        "command": plan.spec["command"],
        "submitted": plan.submitted,
        "attempt": job.task.last_attempt().number,
        "folder": str(job.task.work),
        "python": environment and environment.python_version,
        "packages": environment.packages if environment else [],
        "conda_packages": environment.conda_packages if environment else [],
        "modules": environment.modules if environment else [],
        "stale": state.is_active and is_unheard_of(job),
    }


def current_state(job: Job, launcher: Launcher) -> State:
    state, supervisor = job.task.state(), job.task.supervisor
    if not state.is_active:
        return state
    owner = _owner(job)
    # Only its own host can tell that a job is gone. Until it has a supervisor, its agent answers.
    if not owner.is_here or owner.is_alive:
        return state
    attempt = job.task.last_attempt()
    start = attempt.start()
    if owner.predates_reboot:
        lost = job.lost(f"{host_name()} was restarted")
        return _declare(job, Outcome("succeeded", 0) if _had_succeeded(attempt) else lost)
    if start and not (start.keeper.is_alive or attempt.processes() or attempt.exit_record.exists()):
        return _declare(job, job.lost("all its processes are gone, leaving no exit status"))
    if job.task.state().is_active:
        launcher.start(job)
        deadline = time.monotonic() + _REVIVAL_S
        while time.monotonic() < deadline and job.task.state().is_active:
            if supervisor.is_held() and not attempt.exit_record.exists():
                break
            time.sleep(0.02)
    return job.task.state()


def is_unheard_of(job: Job) -> bool:
    """Its host, which is another that shares this home, has gone silent."""
    return not _owner(job).is_here and not job.task.supervisor.is_held()


def is_going(job: Job, launcher: Launcher) -> bool:
    return current_state(job, launcher).is_active and not is_unheard_of(job)


def _owner(job: Job) -> Process:
    return job.task.supervisor.last_holder() or job.accepted_by


def _had_succeeded(attempt: Attempt) -> bool:
    return attempt.exit_code() == 0 and not attempt.verdict_record.exists()


def _declare(job: Job, outcome: Outcome) -> State:
    job.task.drop_ballast()
    try:
        if job.task.supervisor.take() and job.task.state().is_active:
            job.finish(outcome)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        return job.task.state()._replace(state=outcome.state, reason=outcome.reason)
    return job.task.state()
