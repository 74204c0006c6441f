"""`ferry wait`"""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.ending import conclude
from gpuferry.cli.output import print_json, voice
from gpuferry.jobs import index, views
from gpuferry.jobs.ending import exit_status_of_cleaned
from gpuferry.jobs.follow import Follower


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
            statuses.append(exit_status_of_cleaned(job, voice))
            continue
        options = parameters.options_for(job, given)
        with backends.connect(job.target) as backend:
            backend.link.on_trouble = voice.say
            report = Follower(backend.agent, job.id, {}, voice if job.is_active else None).run(
                until_the_end=True
            )
            ended.append(index.update(job, report))
            statuses.append(conclude(backend.agent, ended[-1], options, shows_table=not as_json))
    if as_json:
        print_json([views.as_json(job) for job in ended])
    return next(filter(None, statuses), 0)
