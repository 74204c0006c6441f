"""Options and arguments that several commands share."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from gpuferry.cli.output import voice
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.plan.config import UserConfig
from gpuferry.plan.options import BY_NAME, FLAG, ONE, Options, merge
from gpuferry.plan.spec import read_typed

CLUSTER_OPTIONS = (
    "cpus",
    "memory",
    "time",
    "partition",
    "account",
    "qos",
    "sbatch",
    "image",
    "queue",
    "via",
    "spark-conf",
)

_SWITCHES = ("warm",)  # flags that the command line can also turn off

_Command = TypeVar("_Command", bound=Callable[..., Any])


def run_options(*names: str, **helps: str) -> Callable[[_Command], _Command]:
    """Options of `run`, with its spelling. They reach the command as keywords, for `typed`.

    `helps` replaces an option's help, by its field.
    """

    def decorate(command: _Command) -> _Command:
        for option in (BY_NAME[name] for name in reversed(names)):
            spelling = f"--{option.name}"
            spelling += f"/--no-{option.name}" if option.name in _SWITCHES else ""
            spellings = filter(None, (option.short, spelling, option.field))
            settings: Json = {"help": helps.get(option.field, option.help)}
            if option.shape == FLAG:
                settings.update(is_flag=True, default=None, callback=_set_voice)
            else:
                settings.update(metavar=option.metavar, multiple=option.shape != ONE)
                settings.update(shell_complete=_COMPLETIONS.get(option.metavar))
            command = click.option(*spellings, **settings)(command)
        return command

    return decorate


def typed(given: Json) -> Json:
    """The options that were on the command line, by name."""
    values = {option.name: given.get(option.field) for option in BY_NAME.values()}
    return {name: value for name, value in values.items() if value not in (None, ())}


def options_for(job: KnownJob, given: Json) -> Options:
    """The options that a job was sent with, under those that were typed now."""
    return merge(job.options or {}, read_typed(typed(given), Path(job.project or "")))


def find_job(reference: str, on: str | None) -> KnownJob:
    """With `on`, among that target's jobs, and by way of it."""
    if on is None:
        job = index.find(reference, say=voice.say)
        if job.successor:
            from gpuferry.jobs import migration

            return migration.try_to_settle(job, voice)
        if job.pool and not job.is_cleaned:
            from gpuferry.jobs import failover

            return failover.by_any_host(job)
        return job
    from gpuferry.jobs import status

    target = UserConfig().target(on)
    cleaned = (
        job for job in index.each_cleaned() if (job.pool or job.target).place == target.place
    )
    return index.find(reference, [*status.discover(target, voice), *cleaned], voice.say)


def _set_voice(_: click.Context, parameter: click.Parameter, value: bool | None) -> bool | None:
    if value:
        voice.tune(quiet=parameter.name == "quiet", verbose=parameter.name == "verbose")
    return value


def _complete_job(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    words: list[str | None] = ["latest"]
    with suppress(FerryError):
        words += [w for job in index.every() if job.report for w in (job.id, job.report.name)]
    return [word for word in dict.fromkeys(words) if word and word.startswith(start)]


def _complete_target(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    names = []
    with suppress(FerryError):
        names = [*UserConfig().names, *(job.target.name for job in index.every())]
    return [name for name in dict.fromkeys(names) if name.startswith(start)]


_COMPLETIONS = {
    "JOB": _complete_job,
    "TARGET": _complete_target,
    **dict.fromkeys(("PATH", "FILE", "DIR"), click.Path().shell_complete),
}

job_argument = click.argument("job", shell_complete=_complete_job)
optional_job_argument = click.argument("job", required=False, shell_complete=_complete_job)
jobs_argument = click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=_complete_job
)
optional_jobs_argument = click.argument(
    "jobs", metavar="[JOB]...", nargs=-1, shell_complete=_complete_job
)
stack_options = run_options(
    "on", "gpus", "gpu-ids", "gpu-memory", "python", "with", "module", "setup", "env",
    *CLUSTER_OPTIONS, "quiet", "verbose",
)  # fmt: skip
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
