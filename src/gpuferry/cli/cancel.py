"""`ferry cancel`"""

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import ending, status, views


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
            voice.error(f"job {job.id} was not cancelled: {error.message}", error.hint)
            exit_status = error.exit_status
    ended = [status.await_stop(job, voice.say) for job in asked]
    for job in ended:
        state = job.report and job.report.state
        if job.is_active:
            voice.warn(f"job {job.id} has been told to stop, but is still {state}")
        else:
            voice.say(
                f"job {job.id} "
                + ("is cancelled" if state == State.CANCELLED else f"had already ended: {state}")
            )
        ending.warn_of_cut_files(job.report.cut_short if job.report else (), voice)
    if as_json:
        print_json([views.as_json(job) for job in ended])
    return exit_status
