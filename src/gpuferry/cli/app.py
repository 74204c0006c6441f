"""The table of commands, and `ferry --help`."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import click

from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.threads import BeforeExit
from gpuferry.version import __version__

# Each command's module, under the command's heading in `--help`. Modules are imported on demand.
_SECTIONS = {
    "Starting jobs": {
        "run": "run",
        "sweep": "run_variants",
        "rerun": "run_variants",
        "resume": "run_variants",
    },
    "Following and ending jobs": {
        "ls": "ls",
        "show": "show",
        "logs": "control",
        "attach": "control",
        "wait": "control",
        "cancel": "control",
        "pull": "control",
        "clean": "clean",
        "du": "du",
        "tensorboard": "tensorboard",
        "profile": "tensorboard",
    },
    "Earlier runs": {
        "compare": "history",
        "diff": "history",
        "code": "history",
    },
    "Interactive work": {
        "shell": "sessions",
        "notebook": "sessions",
        "borrow": "borrow",
    },
    "GPUs and hosts": {
        "gpus": "gpus",
        "top": "top",
        "ui": "ui",
        "reserve": "reservations",
        "reservations": "reservations",
        "release": "reservations",
    },
    "Checks and setup": {
        "env": "env",
        "doctor": "checks",
        "bench": "checks",
        "completion": "completion",
    },
}
_COMMANDS = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_SYNONYMS = {
    **dict.fromkeys(("status", "list", "ps", "jobs"), "ls"),
    **dict.fromkeys(("kill", "stop"), "cancel"),
    **dict.fromkeys(("fetch", "download"), "pull"),
    "submit": "run -d",
    "rm": "clean",
    "help": "--help",
}


class _LazyGroup(click.Group):
    """Imports a command only when it runs, and lists the commands under headings."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return _load(cmd_name)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        import difflib

        nearest = (
            [_SYNONYMS[cmd_name]]
            if cmd_name in _SYNONYMS
            else difflib.get_close_matches(cmd_name, _COMMANDS, 1)
        )
        hint = f"run {cmd_name}" if "." in cmd_name else next(iter(nearest), "--help")
        raise UsageError(f"there is no command {cmd_name}", f"ferry {hint}")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from gpuferry.cli.parameters import write_sections

        rows = {name: (name, _load(name).get_short_help_str()) for name in _COMMANDS}
        sections = {heading: [rows[n] for n in names] for heading, names in _SECTIONS.items()}
        write_sections(formatter, sections)


def _load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f"gpuferry.cli.{_COMMANDS[name]}"), name)
    # Set the whole sentence, so that click wraps it instead of cutting it short.
    command.short_help = command.get_short_help_str(limit=200)
    return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ferry")
def ferry() -> None:
    """Run a training script on a remote GPU host with one command.

    \b
        ferry run --on gpu6 train.py --epochs 5
    """


def run_command(arguments: Sequence[str]) -> int:
    """Run a command line, and return ferry's exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # not every encoding has a sparkline's letters
    try:
        return int(ferry.main(list(arguments), "ferry", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    except SystemExit as stop:  # click exits after shell completion, and on a closed pipe
        return int(stop.code or 0)
    finally:
        with suppress(KeyboardInterrupt):  # a Ctrl-C this late must not change the exit status
            BeforeExit.join_all()
