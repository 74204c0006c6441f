"""`ferry attach`"""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.attended import attend
from gpuferry.jobs.outputs import record


@click.command()
@parameters.job_argument
@parameters.run_options("on", "to", "outputs", "no-pull", "port")
@parameters.run_options("metric", "csv", "quiet", "verbose")
def attach(job: str, **given: Any) -> int:
    """Return to a job, and end as `run` does.

    Its output is shown from the start. Ctrl-C interrupts the job, and Ctrl-\\ leaves it running.
    """
    found = parameters.find_job(job, given["on"])
    record.require_on_host(found)
    options = parameters.options_for(found, given)
    with backends.connect(found.target) as backend:
        console = backend.agent.plan(found.id).console
        return attend(backend, found, console, options)
