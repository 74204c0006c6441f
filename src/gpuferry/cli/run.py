"""`ferry run`"""

from typing import Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.shortcut import RunLine
from gpuferry.cli.starting import start_new
from gpuferry.plan import program
from gpuferry.plan.options import BY_NAME


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Note whether `--` ended the options, which click does not keep."""
        typed = list(args)
        rest = super().parse_args(ctx, args)
        before_what = typed[: len(typed) - len(ctx.params.get("what") or ())]
        # If a word after it were still parsed as an option, it was only an option's value.
        probe = self.make_parser(ctx).parse_args([*before_what, "-m"])[0]
        ctx.params["after_dashes"] = probe.get("what") == ("-m",)
        return rest


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@parameters.run_options(*BY_NAME)
@click.option("-m", "as_module", is_flag=True, help="WHAT is a module, as in `python -m`.")
@parameters.json_option
@click.argument(
    "what", metavar="WHAT [ARG]...", nargs=-1, shell_complete=click.Path().shell_complete
)
def run(
    what: tuple[str, ...], as_module: bool, after_dashes: bool, as_json: bool, **given: Any
) -> int:
    """Run a job: a .py or .sh file, -m MODULE, or -- COMMAND.

    Ferry's options come before WHAT; everything after it is the job's. Ctrl-C interrupts the job,
    and Ctrl-\\ leaves it running. What it writes lands in ferry-runs/latest.
    """
    kind = program.MODULE if as_module else program.COMMAND if after_dashes else None
    return start_new(RunLine(what, kind, parameters.typed(given)), as_json=as_json)
