"""WHAT: a script, `-m MODULE` or `-- COMMAND`, with its arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuferry.core.system.records import Json
from gpuferry.plan import program

_Command = TypeVar("_Command", bound=Callable[..., Any])


class WhatCommand(click.Command):
    """A command whose options end where WHAT begins."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Note whether `--` ended the options, which click does not keep."""
        typed = list(args)
        rest = super().parse_args(ctx, args)
        before_what = typed[: len(typed) - len(ctx.params.get("what") or ())]
        # If a word after it were still parsed as an option, it was only an option's value.
        probe = self.make_parser(ctx).parse_args([*before_what, "-m"])[0]
        ctx.params["after_dashes"] = probe.get("what") == ("-m",)
        return rest


def what_parameters(command: _Command) -> _Command:
    paths = click.Path().shell_complete
    command = click.argument("what", metavar="WHAT [ARG]...", nargs=-1, shell_complete=paths)(
        command
    )
    return click.option("-m", "as_module", is_flag=True, help="WHAT is a module.")(command)


def kind_of(given: Json) -> str | None:
    if given["as_module"]:
        return program.MODULE
    return program.COMMAND if given["after_dashes"] else None
