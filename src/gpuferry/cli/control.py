"""`ferry attach`, `wait`, `cancel` and `pull`, which act on a job that has been submitted."""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, results
from gpuferry.cli.attended import attend
from gpuferry.cli.logs import print_record
from gpuferry.cli.output import print_json, reporter
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import connections, ending, follow, status, views
from gpuferry.jobs.outputs import prefetching, record, trials


@click.command()
@parameters.job_argument
@parameters.run_options("on", "to", "outputs", "no-pull", "port")
@parameters.run_options("metric", "csv", "quiet", "verbose")
def attach(job: str, **given: Any) -> int:
    """Return to a job, and end as `run` does.

    Its output is shown from the start. Ctrl-C interrupts the job, and Ctrl-\\ leaves it running.
    """
    found = parameters.find_job(job, given["on"])
    if found.is_cleaned and (saved := record.with_logs(found)):
        print_record(found, saved, with_notes=True)
        return ending.exit_status_of_cleaned(found, reporter)
    options = parameters.options_for(found, given)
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
    statuses, ended = [], []
    for job in [parameters.find_job(reference, given["on"]) for reference in jobs]:
        if job.is_cleaned:
            ended.append(job)
            statuses.append(ending.exit_status_of_cleaned(job, reporter))
            continue
        options = parameters.options_for(job, given)
        with connections.connect(job.target, reporter) as backend:
            with prefetching.in_background(backend.agent, job, options, reporter):
                done = follow.await_end(backend.agent, job, reporter if job.is_active else None)
            ended.append(done)
            statuses.append(results.conclude(backend.agent, done, options, shows_table=not as_json))
    if as_json:
        print_json([views.as_json(job) for job in ended])
    return next(filter(None, statuses), 0)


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
        try:
            with backends.connect(job.target) as backend:
                backend.cancel(job.id, KILL if kill else CANCEL)
            asked.append(job)
        except FerryError as error:
            reporter.error(f"job {job.id} was not cancelled: {error.message}", error.hint)
            exit_status = error.exit_status
    ended = [status.await_stop(job, reporter.say) for job in asked]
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
@parameters.run_options("on", "to", "quiet", "verbose")
@parameters.json_option
def pull(job: str, globs: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Fetch what a job wrote, also while it runs.

    A GLOB is read as in .gitignore: '*.keras' matches at any depth.
    """
    found = parameters.find_job(job, given["on"])
    record.require_on_host(found)
    to = parameters.options_for(found, given).to
    with connections.connect(found.target, reporter) as backend:
        pulled = ending.pull_on_request(backend.agent, found, to, globs, reporter)
        if found.is_sweep and pulled.folder.exists():
            metric = trials.metric_of(found.report, None)
            rows = trials.fetch(backend.agent, found.id, metric)
            results.keep_beside_outputs(rows, metric, pulled.folder)
    if pulled.is_empty:
        if globs:
            raise FerryError(
                f"no output of job {found.id} matches {' '.join(globs)}",
                f"ferry pull {found.id} fetches all",
            )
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
