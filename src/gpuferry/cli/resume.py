"""`ferry resume`"""

from typing import Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.run import start_again
from gpuferry.plan.options import BY_NAME


@click.command(cls=parameters.GroupedCommand)
@parameters.job_argument
@parameters.run_options(*(name for name in BY_NAME if name != "from"))
@parameters.json_option
def resume(job: str, as_json: bool, **given: Any) -> int:
    """Go on with a job, in a copy of its folder as it left it.

    It becomes a new job. Options override the earlier job's. For other arguments or code, use
    `ferry run` with --from.
    """
    return start_again(job, parameters.typed(given), as_json=as_json, resume=True)
