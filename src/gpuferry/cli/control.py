"""`ferry logs`, `attach`, `wait`, `cancel` and `pull`, which act on a submitted job."""

from collections.abc import Sequence
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, results
from gpuferry.cli.foreground import attend, attend_parts
from gpuferry.cli.output import print_json, reporter, standard_streams
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.jobs import control, ending, pool_sweeps, views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.logs import LogWriter
from gpuferry.jobs.outputs import record
from gpuferry.jobs.outputs.destinations import Pulled


@click.command()
@parameters.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--role", metavar="ROLE[:N]", help="Of a distributed job, such as worker:1.")
@parameters.run_options("on", "quiet", "verbose")
def logs(job: str, follow: bool, role: str | None, on: str | None, **_: bool) -> None:
    """Print a job's stdout and stderr. Ctrl-C only stops watching.

    For a sweep, those of one trial after another, each line marked with its number.
    """
    LogWriter(standard_streams(), reporter, follow=follow).write(parameters.find_job(job, on), role)


@click.command()
@parameters.job_argument
@parameters.run_options("on", "to", "outputs", "no-pull", "port")
@parameters.run_options("metric", "csv", "quiet", "verbose")
def attach(job: str, **given: Any) -> int:
    """Return to a job, and end as `run` does.

    Its output is shown from the start. Ctrl-C interrupts the job, and Ctrl-\\ leaves it running.
    """
    found = parameters.reach_job(job, given["on"])
    options = parameters.options_for(found, given)
    if pool_sweeps.is_all_cleaned(found):
        LogWriter(standard_streams(), reporter, follow=True).write(found)
        return ending.conclude_cleaned(found, options, reporter).exit_status
    if pool_sweeps.has_parts(found):
        return attend_parts(found, options)
    with backends.connect(found.target) as backend:
        console = backend.agent.plan(found.id).console
        return attend(backend, found, console, options)


@click.command()
@parameters.jobs_argument
@parameters.run_options("on", "to", "outputs", "no-pull", "metric", "csv", "quiet", "verbose")
@parameters.json_option
def wait(jobs: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Wait for jobs to end, and fetch their outputs.

    The exit status is the first that is not 0. Ctrl-C only stops waiting.
    """
    conclusions = []
    for job in [parameters.find_job(reference, given["on"]) for reference in jobs]:
        options = parameters.options_for(job, given)
        conclusions.append(control.wait(job, options, reporter))
        results.present(conclusions[-1], options, shows_table=not as_json)
    if as_json:
        print_json([views.as_json(each.job) for each in conclusions])
    return next((each.exit_status for each in conclusions if each.exit_status), 0)


@click.command()
@parameters.jobs_argument
@click.option("--kill", is_flag=True, help="Send KILL at once.")
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def cancel(jobs: tuple[str, ...], kill: bool, on: str | None, as_json: bool, **_: bool) -> int:
    """Stop jobs: TERM to all their processes, and KILL after their --grace.

    Their outputs stay, for `pull` and `resume`.
    """
    asked, exit_status = [], 0
    for job in [parameters.find_job(reference, on) for reference in jobs]:
        parts, failures = control.ask_to_stop(job, KILL if kill else CANCEL, reporter)
        if parts or not failures:
            asked.append((job, parts))
        for error in failures:
            outcome = f"not all of job {job.id} was" if parts else f"job {job.id} was not"
            again = f"ferry cancel {job.id} again, once that host answers"
            hint = again if parts and isinstance(error, LinkLost) else error.hint
            reporter.error(f"{outcome} cancelled: {error.message}", hint)
            exit_status = error.exit_status
    ended = [control.await_stop(job, parts, reporter) for job, parts in asked]
    for job in ended:
        state = job.report and job.report.state
        if job.is_active:
            reporter.warn(f"job {job.id} has been told to stop, but is still {state}")
        elif state == State.CANCELLED:
            reporter.say(f"job {job.id} is cancelled")
        else:
            reporter.say(f"job {job.id} had already ended: {state}")
        ending.warn_of_cut_files(job.report.cut_short if job.report else (), reporter)
    if as_json:
        print_json([views.as_json(job) for job in ended])
    return exit_status


@click.command()
@parameters.job_argument
@click.argument("globs", metavar="[GLOB]...", nargs=-1)
@click.option("--attempt", metavar="N", type=int, help="Fetch attempt N's replaced files.")
@parameters.run_options("on", "to", "quiet", "verbose")
@parameters.json_option
def pull(
    job: str, globs: tuple[str, ...], attempt: int | None, as_json: bool, **given: Any
) -> None:
    """Fetch what a job wrote, also while it runs.

    A GLOB is read as in .gitignore: '*.keras' matches at any depth.
    """
    found = parameters.find_job(job, given["on"])
    to = parameters.options_for(found, given).to
    if attempt is None:
        pulled = control.pull(found, to, globs, reporter)
    else:
        pulled = control.pull_attempt(found, attempt, to, globs, reporter)
    if globs:
        _check_matches(globs, pulled, found)
    elif pulled.is_empty:
        saved = record.load(found.id)
        remark = ending.remark_on_outputs(saved.report, has_any=False) if saved else None
        reporter.say(remark or f"job {found.id} has written no files")
    if as_json:
        print_json(
            {
                "id": found.id,
                "folder": str(pulled.folder),
                "files": sorted(pulled.files),
                "set_aside": {path: str(place) for path, place in pulled.set_aside.items()},
                "replaced": {path: str(place) for path, place in pulled.replaced.items()},
                "skipped": pulled.skipped,
            }
        )
    control.require_all_fetched(pulled, found)


def _check_matches(globs: Sequence[str], pulled: Pulled, job: KnownJob) -> None:
    """Warn of the globs that match no output. Raise instead if the pull has found nothing."""
    # An exclusion matches nothing by itself, so it is named only if there is no other glob.
    inclusions = [glob for glob in globs if not glob.startswith("!")]
    if unmatched := [glob for glob in inclusions or globs if glob not in pulled.matched_globs]:
        message = f"no output of job {job.id} matches {' '.join(unmatched)}"
        if pulled.is_empty:
            raise FerryError(message, f"ferry pull {job.id}, which fetches all")
        reporter.warn(message)
