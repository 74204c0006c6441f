"""The click options and arguments that several commands share, and the layout of their help.

`ferry run` imports this before it connects, so whatever it does not need is imported late.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuferry.cli.output import reporter
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.plan import program
from gpuferry.plan.config import UserConfig
from gpuferry.plan.options import BY_NAME, GENERAL, OPTIONS, Commands, Options, merge, taken_by
from gpuferry.plan.spec import read_typed

if TYPE_CHECKING:
    from gpuferry.jobs.index import KnownJob

_Command = TypeVar("_Command", bound=Callable[..., Any])


class GroupedCommand(click.Command):
    """A command with so many options that its help lists them under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {option.field: option.group for option in OPTIONS}
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                heading = groups.get(parameter.name or "", GENERAL).heading
                sections.setdefault(heading, []).append(row)
        write_sections(formatter, sections)


def write_sections(
    formatter: click.HelpFormatter, sections: dict[str, list[tuple[str, str]]]
) -> None:
    """Write rows of help under their headings, with the same columns in every section."""
    width = max(len(term) for rows in sections.values() for term, _ in rows)
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl([(term.ljust(width), text) for term, text in rows])


class WhatCommand(GroupedCommand):
    """A command whose options end at WHAT: a script, `-m MODULE` or `-- COMMAND`."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, and record whether `--` ended the options, which click forgets."""
        words = list(args)
        rest = super().parse_args(ctx, args)
        before_what = words[: len(words) - len(ctx.params.get("what") or ())]
        # If an appended `-m` would still parse as an option, `--` was only some option's value.
        ctx.params["after_dashes"] = "--" in before_what and (
            self.make_parser(ctx).parse_args([*before_what, "-m"])[0].get("what") == ("-m",)
        )
        return rest


def what_parameters(command: _Command) -> _Command:
    """Add `-m` and WHAT to a `WhatCommand`."""
    what = click.argument("what", metavar="WHAT [ARG]...", nargs=-1, shell_complete=_complete_path)
    return click.option("-m", "as_module", is_flag=True, help="WHAT is a module.")(what(command))


def kind_of(given: Json) -> str | None:
    """Return the kind of program that `-m` or `--` asked for, if either was given."""
    if given["as_module"]:
        return program.MODULE
    return program.COMMAND if given["after_dashes"] else None


def options_of(command: Commands) -> Callable[[_Command], _Command]:
    """Add all the options that `Options` declares for a command."""
    return run_options(*taken_by(command))


def run_options(*names: str, **helps: str) -> Callable[[_Command], _Command]:
    """Add the named options of `Options`. The command gets them as keywords, to pass to `typed`.

    `helps` replaces an option's help, by its field.
    """

    def decorate(command: _Command) -> _Command:
        for option in (BY_NAME[name] for name in reversed(names)):
            flag = f"--{option.name}"
            flag += f"/--no-{option.name}" if option.negatable else ""
            settings: Json = {"help": helps.get(option.field, option.help)}
            if option.is_flag:
                settings.update(is_flag=True, default=None, callback=_set_verbosity)
            else:
                settings.update(metavar=option.metavar, multiple=option.is_repeatable)
                settings.update(shell_complete=_COMPLETIONS.get(option.metavar))
            spellings = filter(None, (option.short, flag, option.field))
            command = click.option(*spellings, **settings)(command)
        return command

    return decorate


def typed(given: Json) -> Json:
    """Return the options that were on the command line, by name."""
    values = {option.name: given.get(option.field) for option in OPTIONS}
    return {name: value for name, value in values.items() if value not in (None, ())}


def options_for(job: "KnownJob", given: Json) -> Options:
    """Return the options that a job was submitted with, overridden by those typed now."""
    return merge(job.options or {}, read_typed(typed(given), Path(job.project or "")))


def find_job(reference: str, on: str | None) -> "KnownJob":
    """Find a job in the local index or, with `on`, among the jobs that that target has."""
    from gpuferry.jobs import status

    return status.find(reference, reporter, UserConfig().target(on) if on is not None else None)


def reach_job(reference: str, on: str | None) -> "KnownJob":
    """Find a job to connect to, failing over to another of its hosts if its own is down."""
    from gpuferry.jobs import failover

    return failover.by_any_host(find_job(reference, on))


def find_parts(references: Iterable[str], on: str | None) -> list["KnownJob"]:
    """Find jobs, and expand each sweep on a pool into its parts, one for each host."""
    from gpuferry.jobs import pool_sweeps

    return [part for name in references for part in pool_sweeps.parts_of(find_job(name, on))]


def _set_verbosity(_: click.Context, parameter: click.Parameter, value: bool | None) -> bool | None:
    if value:
        reporter.tune(quiet=parameter.name == "quiet", verbose=parameter.name == "verbose")
    return value


def _complete_job(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from gpuferry.jobs import index

    words: list[str | None] = ["latest"]
    with suppress(FerryError):
        words += [w for job in index.every() if job.report for w in (job.id, job.report.name)]
    return [word for word in dict.fromkeys(words) if word and word.startswith(start)]


def _complete_target(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from gpuferry.jobs import index

    names = []
    with suppress(FerryError):
        names = [*UserConfig().names, *(job.target.name for job in index.every())]
    return [name for name in dict.fromkeys(names) if name.startswith(start)]


_complete_path = click.Path().shell_complete
_COMPLETIONS = {
    "JOB": _complete_job,
    "TARGET": _complete_target,
    **dict.fromkeys(("PATH", "FILE", "DIR"), _complete_path),
}

job_argument = click.argument("job", shell_complete=_complete_job)
optional_job_argument = click.argument("job", required=False, shell_complete=_complete_job)
jobs_argument = click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=_complete_job
)
optional_jobs_argument = click.argument(
    "jobs", metavar="[JOB]...", nargs=-1, shell_complete=_complete_job
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
