"""`ferry shell`"""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.output import voice
from gpuferry.core.model.state import WAITING_STATES
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import ending
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.sessions import serving
from gpuferry.jobs.sessions.serving import Session
from gpuferry.jobs.sessions.shell import converse
from gpuferry.plan.options import Commands


@click.command(cls=parameters.GroupedCommand)
@parameters.optional_job_argument
@parameters.options_of(Commands.SESSION)
def shell(job: str | None, **given: Any) -> int:
    """Open a shell on a leased GPU, in the project's environment; or in a running job.

    What you write there lands in ferry-runs/latest when you leave.
    """
    typed = parameters.typed(given)
    if job:
        for name in typed.keys() - {"on", "quiet", "verbose"}:
            raise UsageError(f"--{name} is for a new shell, and job {job} has what it has")
        return _visit(parameters.find_job(job, given["on"]))
    spec = serving.with_idle_limit(serving.spec_for("shell", typed))
    with serving.started(spec, voice) as session:
        session.details()
        if converse(session) is None and not session.has_ended.wait(3):
            session.is_let_go = True
            raise FerryError(
                f"lost the shell on {session.job.target.name}, which goes on until it is idle",
                f"ferry shell {session.job.id}, ferry logs or ferry pull, when the link is back",
            )
        session.has_ended.wait()
        return ending.conclude(session.backend.agent, session.job, spec.options, voice)


def _visit(job: KnownJob) -> int:
    if job.is_sweep:
        raise UsageError(f"job {job.id} is a sweep", f"one trial, such as {job.id}.1")
    with backends.connect(job.target) as backend:
        session = Session(backend, job, None)
        for report in backend.status([job.id]):
            if report.state in WAITING_STATES:
                voice.say(f"job {job.id} is {report.state}; waiting for it to start")
        status = converse(session, session.visit())
    if status is None:
        raise FerryError(f"lost the shell in job {job.id}", f"ferry show {job.id}")
    return status
