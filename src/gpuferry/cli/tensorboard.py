"""`ferry tensorboard`"""

import subprocess
from contextlib import suppress
from typing import Any

import click

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.output import voice
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs import tensorboard as board
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import fetching
from gpuferry.jobs.outputs.pull import Pulled, Selection
from gpuferry.jobs.reporter import WithoutBars

_EVENTS = ("*.tfevents.*", "*.xplane.pb")
_PAUSE_S = 5


@click.command()
@parameters.job_argument
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 6006, or the next free]")
@parameters.run_options("on", "quiet", "verbose")
def tensorboard(job: str, port: int | None, **given: Any) -> None:
    """Run TensorBoard here, on a job's event files, and keep those in step.

    The first line is its link. Ctrl-C ends it, and leaves the job alone.
    """
    found = parameters.find_job(job, given["on"])
    with backends.connect(found.target) as backend:
        backend.link.on_trouble = voice.say
        found, pulled = _catch_up(backend, found)
        if not pulled.files:
            voice.say(f"job {found.id} has written no event files{' yet' * found.is_active}")
        with board.serving(pulled.folder, port, voice) as (server, link):
            print(link, flush=True)
            while found.is_active and server.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_PAUSE_S)
                found, _ = _catch_up(backend, found)
            raise FerryError(f"TensorBoard has ended with status {server.wait()}")


def _catch_up(backend: Backend, job: KnownJob) -> tuple[KnownJob, Pulled]:
    """The state first, so that the last events of a job that has ended are here."""
    for report in backend.status([job.id]):
        job = index.update(job, report)
    return job, fetching.fetch(backend.agent, job, WithoutBars(voice), Selection(globs=_EVENTS))
