"""`ferry attach`, `wait`, `cancel` and `pull`, which act on a job that has been submitted."""

from collections.abc import Sequence
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, results
from gpuferry.cli.attended import attend
from gpuferry.cli.logs import print_record
from gpuferry.cli.output import print_json, reporter
from gpuferry.cli.pool_sweeps import attend_parts, await_parts
from gpuferry.core.model.report import TrialReport
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.jobs import connections, ending, follow, pool_sweeps, status, views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import prefetching, record, trials
from gpuferry.jobs.outputs.destinations import Pulled
from gpuferry.jobs.outputs.pull import Selection
from gpuferry.jobs.outputs.pull import pull as pull_task


@click.command()
@parameters.job_argument
@parameters.run_options("on", "to", "outputs", "no-pull", "port")
@parameters.run_options("metric", "csv", "quiet", "verbose")
def attach(job: str, **given: Any) -> int:
    """Return to a job, and end as `run` does.

    Its output is shown from the start. Ctrl-C interrupts the job, and Ctrl-\\ leaves it running.
    """
    found = parameters.find_job(job, given["on"])
    if pool_sweeps.has_parts(found) and not pool_sweeps.is_all_cleaned(found):
        return attend_parts(found, parameters.options_for(found, given))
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
        if pool_sweeps.is_all_cleaned(job):
            ended.append(ending.as_recorded(job))
            statuses.append(ending.exit_status_of_cleaned(job, reporter))
            continue
        options = parameters.options_for(job, given)
        if pool_sweeps.has_parts(job):
            done, exit_status = await_parts(job, options, shows_table=not as_json)
            ended.append(done)
            statuses.append(exit_status)
            continue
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
    for job in parameters.find_parts(jobs, on):
        try:
            with backends.connect(job.target) as backend:
                backend.cancel(job.id, KILL if kill else CANCEL)
            asked.append(job)
        except FerryError as error:
            if isinstance(error, NoSuchJob) and pool_sweeps.is_part(job):
                continue  # the sweep's other parts are all that there is to stop
            reporter.error(f"job {job.id} was not cancelled: {error.message}", error.hint)
            exit_status = error.exit_status
    ended = list(pool_sweeps.folded([status.await_stop(job, reporter.say) for job in asked]))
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
@click.option("--attempt", metavar="N", type=int, help="What a retry has replaced of attempt N.")
@parameters.run_options("on", "to", "quiet", "verbose")
@parameters.json_option
def pull(
    job: str, globs: tuple[str, ...], attempt: int | None, as_json: bool, **given: Any
) -> None:
    """Fetch what a job wrote, also while it runs.

    A GLOB is read as in .gitignore: '*.keras' matches at any depth.
    """
    found = parameters.find_job(job, given["on"])
    if pool_sweeps.is_all_cleaned(found):
        record.require_on_host(found)
    to = parameters.options_for(found, given).to
    pulled = (
        _pull(found, to, globs) if attempt is None else _pull_attempt(found, attempt, to, globs)
    )
    unmatched = [glob for glob in globs if glob not in pulled.matched_globs and glob[:1] != "!"]
    nothing_matches = f"no output of job {found.id} matches {' '.join(unmatched or globs)}"
    if globs and pulled.is_empty and (unmatched or not pulled.matched_globs):
        raise FerryError(nothing_matches, f"ferry pull {found.id}, which fetches all")
    if unmatched:
        reporter.warn(nothing_matches)
    if pulled.is_empty and not globs:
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
    ending.require_all_fetched(pulled, found)


def _pull(job: KnownJob, to: str | None, globs: Sequence[str]) -> Pulled:
    metric, pulls, rows = trials.metric_of(job.report, None), [], list[TrialReport]()
    parts = pool_sweeps.parts_of(job)
    for part in parts:
        try:
            record.require_on_host(part)
            with connections.connect(part.target, reporter) as backend:
                pulls.append(ending.pull_on_request(backend.agent, part, to, globs, reporter))
                rows += trials.fetch(backend.agent, part.id, metric) if part.is_sweep else []
        except NoSuchJob:
            if part is parts[-1] and not pulls:
                raise
            reporter.warn(f"the trials on {part.target.name} are not there to fetch")
            rows += saved.trials if (saved := record.load(part.id)) else ()
    for other in pulls[1:]:
        pulls[0].absorb(other)
    if rows and pulls[0].folder.exists():
        results.keep_beside_outputs(trials.ranked(rows, metric), metric, pulls[0].folder)
    return pulls[0]


def _pull_attempt(job: KnownJob, number: int, to: str | None, globs: Sequence[str]) -> Pulled:
    with connections.connect(job.target, reporter) as backend:
        kept = [n for report in backend.status([job.id]) for n in report.kept_attempts]
        if number not in kept:
            hint = f"--attempt {kept[-1]}" if kept else f"ferry pull {job.id}"
            raise FerryError(f"no replaced file of attempt {number} of job {job.id} is kept", hint)
        task = (f"{job.id}:attempt-{number}", f"attempt-{number}")
        pulled = pull_task(backend.agent, job, reporter, Selection(to, globs), task)
    ending.describe_pull(pulled, job, reporter)
    return pulled
