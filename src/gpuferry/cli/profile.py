"""`ferry profile`"""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs.outputs import pull
from gpuferry.plan.textfiles import shown
from gpuferry.plan.units import parse_duration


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
    found = parameters.find_job(job, given["on"])
    with backends.connect(found.target) as backend:
        for report in backend.status([found.id]):
            if report.state != State.RUNNING:
                raise FerryError(f"job {found.id} is not running, but {report.state}")
        answer = backend.agent.profile(found.id, seconds=seconds)
        traces = pull.Selection(globs=[f"/{answer['folder']}/"])
        pulled = pull.pull(backend.agent, found, voice, traces)
    for problem in answer["problems"]:
        voice.error(f"no trace of {problem}")
    folder = pulled.folder / answer["folder"]
    if as_json:
        print_json({"id": found.id, "folder": str(folder), "files": sorted(pulled.files)})
    elif pulled.files:
        print(shown(folder))
        voice.say(f"ferry tensorboard {found.id} shows the traces")
    return FerryError.exit_status if answer["problems"] else 0
