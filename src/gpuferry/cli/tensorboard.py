"""`ferry tensorboard` and `profile`, which show a job's curves and capture its traces."""

import subprocess
from contextlib import suppress
from typing import Any

import click

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, reporter
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import failover, index
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import destinations, fetching, pull
from gpuferry.jobs.outputs.pull import Selection
from gpuferry.jobs.reporter import WithoutBars
from gpuferry.jobs.tensorboard import serving
from gpuferry.plan.textfiles import shown
from gpuferry.plan.units import parse_duration

_EVENTS = ("*.tfevents.*", "*.xplane.pb")
_PAUSE_S = 5


@click.command()
@parameters.jobs_argument
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 6006, or the next free]")
@parameters.run_options("on", "quiet", "verbose")
def tensorboard(jobs: tuple[str, ...], port: int | None, **given: Any) -> None:
    """Run TensorBoard here, on the event files of jobs or a sweep, and keep those in step.

    The first line is its link. Ctrl-C ends it, and leaves the jobs alone.
    """
    found = list(map(failover.by_any_host, parameters.find_parts(jobs, given["on"])))
    with ConnectionPool() as connection_pool:
        active = [
            job
            for job in found
            if not job.is_cleaned and _catch_up(connection_pool[job.target], job)
        ]
        folders = {_label(job): destinations.own_folder(job) for job in found}
        if not any(any(folder.rglob("*.tfevents.*")) for folder in folders.values()):
            who = f"job {found[0].id} has" if len(folders) == 1 else "those jobs have"
            reporter.say(f"{who} written no event files{' yet' if active else ''}")
        with serving(folders, port, reporter) as (server, link):
            print(link, flush=True)
            while active and server.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_PAUSE_S)
                active = [job for job in active if _catch_up(connection_pool[job.target], job)]
            raise FerryError(f"TensorBoard has ended with status {server.wait()}")


def _label(job: KnownJob) -> str:
    name = job.report and job.report.name
    return f"{name}-{index.whole_id(job.id)}" if name else index.whole_id(job.id)


def _catch_up(backend: Backend, job: KnownJob) -> bool:
    """Fetch the job's state and then its events, so as to miss none. Say whether it is active."""
    backend.link.on_trouble = reporter.say
    for report in backend.status([job.id]):
        job = index.update(job, report)
    fetching.fetch(backend.agent, job, WithoutBars(reporter), Selection(globs=_EVENTS))
    return job.is_active


@click.command()
@parameters.job_argument
@click.option("--for", "length", metavar="DURATION", default="2s", help="How long. [default: 2s]")
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def profile(job: str, length: str, as_json: bool, **given: Any) -> int:
    """Capture a trace from all workers of a job that was started with --profile."""
    seconds = parse_duration(length, likely_units=("seconds", "minutes"))
    if not seconds:
        raise UsageError("--for must be more than zero")
    found = parameters.reach_job(job, given["on"])
    with backends.connect(found.target) as backend:
        for report in backend.status([found.id]):
            if report.state != State.RUNNING:
                raise FerryError(f"job {found.id} is not running, but {report.state}")
        answer = backend.agent.profile(found.id, seconds=seconds)
        traces = Selection(globs=[f"/{answer['folder']}/"])
        pulled = pull.pull(backend.agent, found, reporter, traces)
    for problem in answer["problems"]:
        reporter.error(f"no trace of {problem}")
    folder = pulled.folder / answer["folder"]
    if as_json:
        print_json({"id": found.id, "folder": str(folder), "files": sorted(pulled.files)})
    elif pulled.files:
        print(shown(folder))
        reporter.say(f"ferry tensorboard {found.id} shows the traces")
    return FerryError.exit_status if answer["problems"] else 0
