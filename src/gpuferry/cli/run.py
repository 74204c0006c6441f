"""`ferry run`"""

from typing import Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.shortcut import RunLine
from gpuferry.cli.starting import start_new
from gpuferry.cli.what import WhatCommand, kind_of, what_parameters
from gpuferry.plan.options import OF_RUN


@click.command(cls=WhatCommand)
@parameters.run_options(*OF_RUN)
@parameters.json_option
@what_parameters
def run(what: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Run a job: a .py, .sh or .ipynb file, -m MODULE, or -- COMMAND.

    Ferry's options come before WHAT; everything after it is the job's. Ctrl-C interrupts the job,
    and Ctrl-\\ leaves it running. What it writes lands in ferry-runs/latest.
    """
    return start_new(RunLine(what, kind_of(given), parameters.typed(given)), as_json=as_json)
