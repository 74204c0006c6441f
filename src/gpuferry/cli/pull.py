"""`ferry pull`"""

from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import parameters, ranking
from gpuferry.cli.output import print_json, voice
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import ending
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.outputs.trials import fetch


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
    with backends.connect(found.target) as backend:
        backend.link.on_trouble = voice.say
        pulled = ending.pull_on_request(backend.agent, found, to, globs, voice)
        if found.is_sweep and found.report and pulled.folder.exists():
            metric = trials.metric_of(found.report, None)
            ranking.keep_beside_outputs(
                fetch(backend.agent, found.id, metric), metric, pulled.folder
            )
    if pulled.is_empty:
        if globs:
            raise FerryError(
                f"no output of job {found.id} matches {' '.join(globs)}",
                f"ferry pull {found.id} fetches all",
            )
        saved = record.load(found.id)
        remark = ending.remark_on_outputs(saved.report, has_any=False) if saved else None
        voice.say(remark or f"job {found.id} has written no files")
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
