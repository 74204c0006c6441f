"""`ferry logs`"""

import sys

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.output import voice
from gpuferry.jobs import index
from gpuferry.jobs.follow import Follower


@click.command()
@parameters.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@parameters.run_options("on", "quiet", "verbose")
def logs(job: str, follow: bool, on: str | None, **_: bool) -> None:
    """Print a job's stdout and stderr. Ctrl-C only stops watching."""
    found = parameters.find_job(job, on)
    sinks = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    with backends.connect(found.target) as backend:
        backend.storage.on_trouble = voice.say
        follower = Follower(backend.storage, found.id, sinks, voice if follow else None)
        report = follower.run(until_the_end=follow)
    index.update(found, report)
    if not report["started"]:
        why = f": {report['reason']}" if report["reason"] else ""
        voice.say(f"job {found.id} has not run ({report['state']}){why}")
