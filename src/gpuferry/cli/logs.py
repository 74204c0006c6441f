"""`ferry logs`"""

import sys

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.output import voice
from gpuferry.jobs import index, trials
from gpuferry.jobs.follow import Follower, Marked
from gpuferry.link.link import Link


@click.command()
@parameters.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@parameters.run_options("on", "quiet", "verbose")
def logs(job: str, follow: bool, on: str | None, **_: bool) -> None:
    """Print a job's stdout and stderr. Ctrl-C only stops watching.

    For a sweep, those of one trial after another, each line marked with its number.
    """
    found = parameters.find_job(job, on)
    sinks = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    with backends.connect(found.target) as backend:
        backend.storage.on_trouble = voice.say
        if found.is_sweep:
            _print_each_trial(backend.storage, found.id, follow)
            return
        follower = Follower(backend.storage, found.id, sinks, voice if follow else None)
        report = follower.run(until_the_end=follow)
    index.update(found, report)
    if not report["started"]:
        why = f": {report['reason']}" if report["reason"] else ""
        voice.say(f"job {found.id} has not run ({report['state']}){why}")


def _print_each_trial(link: Link, sweep_id: str, follow: bool) -> None:
    for trial in trials.fetch(link, sweep_id):
        if follow or trial["started"]:
            mark = f"[trial {trial['id'].partition('.')[2]}] ".encode()
            streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
            sinks = {name: Marked(stream, mark) for name, stream in streams.items()}
            Follower(link, trial["id"], sinks, None).run(until_the_end=follow)
            for sink in sinks.values():
                sink.end_line()
