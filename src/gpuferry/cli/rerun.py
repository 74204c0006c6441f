"""`ferry rerun` and `resume`, which start a new job from an earlier one."""

from typing import Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.run import start_again
from gpuferry.plan.options import BY_NAME


@click.command(cls=parameters.GroupedCommand)
@parameters.job_argument
@click.option("--failed", is_flag=True, help="Only what failed, timed out or was lost.")
@parameters.run_options(*BY_NAME)
@parameters.json_option
def rerun(job: str, failed: bool, as_json: bool, **given: Any) -> int:
    """Run a job again from the start, with the same code and packages.

    It becomes a new job. Options override the earlier job's. For other arguments or code, use
    `ferry run`.
    """
    return start_again(
        job, parameters.typed(given), as_json=as_json, resume=False, only_failed=failed
    )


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
