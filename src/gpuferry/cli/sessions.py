"""`ferry shell` and `notebook`, which open interactive sessions on a leased GPU."""

import signal
from contextlib import ExitStack, suppress
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, ui
from gpuferry.cli.foreground import Detached, detach, handling
from gpuferry.cli.output import reporter
from gpuferry.core.model.state import WAITING_STATES
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import ending, ports
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import destinations, fetching, pull, record
from gpuferry.jobs.reporter import WithoutBars
from gpuferry.jobs.sessions import serving
from gpuferry.jobs.sessions.serving import Session
from gpuferry.jobs.sessions.shell import interact
from gpuferry.plan.options import Commands, Options

_EDITS = ("*.ipynb", "*.py", "*.md", "*.toml", "*.yaml", "*.yml")
_DETACHING_SIGNALS = (signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)
_PAUSE_S = 5
_USUAL_PORT = 8888


@click.command(cls=parameters.GroupedCommand)
@parameters.optional_job_argument
@parameters.options_of(Commands.SESSION)
def shell(job: str | None, **given: Any) -> int:
    """Open a shell on a leased GPU, in the project's environment; or in a job, running or ended.

    What you write there lands in ferry-runs/latest when you leave.
    """
    typed = parameters.typed(given)
    if job:
        for name in typed.keys() - {"on", "quiet", "verbose"}:
            raise UsageError(f"--{name} is for a new shell, and job {job} has what it has")
        return _visit(parameters.reach_job(job, given["on"]))
    spec = serving.with_idle_limit(serving.spec_for("shell", typed))
    with serving.started(spec, reporter) as session:
        session.details()
        if interact(session) is None and not session.has_ended.wait(3):
            session.is_detached = True
            raise FerryError(
                f"lost the shell on {session.job.target.name}, which goes on until it is idle",
                f"ferry shell {session.job.id}, ferry logs or ferry pull, when the link is back",
            )
        session.has_ended.wait()
        return _conclude(session, spec.options)


def _conclude(session: Session, options: Options) -> int:
    return ending.conclude(session.backend.agent, session.job, options, reporter).exit_status


def _visit(job: KnownJob) -> int:
    if job.is_sweep:
        raise UsageError(f"job {job.id} is a sweep", f"one trial, such as {job.id}.1")
    record.require_on_host(job)
    with backends.connect(job.target) as backend:
        session = Session(backend, job, None)
        for report in backend.status([job.id]):
            if report.state in WAITING_STATES:
                reporter.say(f"job {job.id} is {report.state}; waiting for it to start")
            elif not report.is_active:
                reporter.say(f"job {job.id} has ended, so this shell has no GPU and no secrets")
        status = interact(session, session.start_shell())
    if status is None:
        raise FerryError(f"lost the shell in job {job.id}", f"ferry show {job.id}")
    return status


@click.command(cls=parameters.GroupedCommand)
@parameters.optional_job_argument
@click.option("--port", "here", type=click.IntRange(1, 65535), help="[default: 8888, or any]")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@parameters.options_of(Commands.SESSION)
def notebook(job: str | None, here: int | None, no_browser: bool, **given: Any) -> int:
    """Open JupyterLab on a leased GPU, in the project's environment; or return to one.

    The first line is its link. What you save comes back into the project. Ctrl-C ends it, and
    Ctrl-\\ leaves it running.
    """
    with ExitStack() as stack:
        session, options = _rejoin(job, given, stack) if job else _start(given, stack)
        try:
            token = (session.details() or {})["token"]
        except FerryError:
            if job and session.has_ended.is_set():
                return _conclude(session, options)
            raise
        # From here on the session may hold the user's work, so only Ctrl-C stops it.
        session.is_detached = True
        listener = stack.enter_context(ports.listen(lambda: session.dial()[1], here or _USUAL_PORT))
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/lab?token={token}"
        try:
            stack.enter_context(handling(_DETACHING_SIGNALS, detach))
            print(link, flush=True)
            if not no_browser:
                ui.open_privately(link, stack)
            _sync_edits(session, options)
        except Detached as leaving:
            reporter.warn(
                f"JupyterLab goes on until it is idle; ferry notebook {session.job.id} returns"
            )
            return leaving.exit_status
        except KeyboardInterrupt:
            reporter.say("ending JupyterLab")
            session.stop()
        if not session.has_ended.is_set():
            host, again = session.job.target.name, f"ferry notebook {session.job.id}, later"
            raise FerryError(
                f"{host} does not answer, so JupyterLab goes on until it is idle", again
            )
        status = _conclude(session, options)
        return 0 if status == 128 + signal.SIGTERM else status


def _start(given: dict[str, Any], stack: ExitStack) -> tuple[Session, Options]:
    spec = serving.with_idle_limit(serving.spec_for("notebook", parameters.typed(given)))
    # The configured output options are meant for training runs; edits go back into the project.
    own: Json = {"to": str(spec.project), "outputs": (), "no_pull": False}
    options = spec.options._replace(**{k: v for k, v in own.items() if not given[k]})
    return stack.enter_context(serving.started(spec._replace(options=options), reporter)), options


def _rejoin(reference: str, given: dict[str, Any], stack: ExitStack) -> tuple[Session, Options]:
    if reference.endswith(".ipynb"):
        raise UsageError("it takes no file", f"ferry notebook, or ferry run {reference} to run it")
    job = parameters.reach_job(reference, given["on"])
    if not job.report or list(job.report.command[:2]) != ["ferry", "notebook"]:
        raise UsageError(f"job {job.id} is no notebook", f"ferry shell {job.id}")
    session = Session(stack.enter_context(backends.connect(job.target)), job, reporter)
    return session, parameters.options_for(job, given)


def _sync_edits(session: Session, options: Options) -> None:
    """Fetch the user's edits every few seconds, until the job has ended."""
    edits = pull.Selection(options.to, _EDITS, pull.AUTOMATIC_LIMIT_BYTES)
    while not session.has_ended.wait(_PAUSE_S):
        if options.no_pull:
            continue
        # The link may be down. The final pull reports any error that persists.
        with suppress(FerryError):
            agent, job = session.backend.agent, session.job
            pulled = fetching.fetch(agent, job, WithoutBars(reporter), edits)
            conflicts = destinations.Pulled(pulled.folder, set_aside=pulled.set_aside)
            ending.describe_pull(conflicts, job, reporter)
