"""`ferry sweep`, `rerun` and `resume`: the other commands that start jobs as `ferry run` does."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import reporter
from gpuferry.cli.parameters import WhatCommand, kind_of, what_parameters
from gpuferry.cli.run import start, start_again
from gpuferry.core.model.plan import Sweep
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import spec, sweeps
from gpuferry.plan.options import BY_NAME, Commands

_COUNT = click.IntRange(min=1)


@click.command(cls=WhatCommand)
@click.option("--grid", metavar="NAME=A,B,...", multiple=True, help="Values, or LOW..HIGH.")
@click.option("--random", "draws", metavar="N", type=_COUNT, help="Draw N points of the grid.")
@click.option("--seed", metavar="N", type=int, help="Draw the same points again.")
@click.option("--trials", metavar="CSV", type=Path, help="A trial for each row.")
@click.option("--max-parallel", metavar="N", type=_COUNT, help="Trials at a time, at most.")
@click.option("--stop-early", is_flag=True, help="Stop the trials that fall behind on --metric.")
@parameters.options_of(Commands.SWEEP)
@parameters.json_option
@what_parameters
def sweep(
    what: tuple[str, ...],
    grid: tuple[str, ...],
    draws: int | None,
    seed: int | None,
    trials: Path | None,
    max_parallel: int | None,
    stop_early: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Run a job for each combination of values, which replace {NAME} in its arguments.

    \b
        ferry sweep --grid lr=0.1,0.01 --metric val_loss train.py --lr {lr}

    The sweep is listed, awaited, cancelled and pulled as one. Its Nth trial is the job SWEEP.N.
    """
    job = spec.build(what, kind_of(given), parameters.typed(given))
    if stop_early and not job.options.metric:
        raise UsageError("--stop-early needs a figure to judge trials by", "--metric val_loss")
    planned, of_the_grid = sweeps.build(grid, draws, trials, seed, reporter.warn)
    planned = sweeps.spelt_as_used(planned, job)
    _check_names(planned, planned.names[len(planned.names) - len(of_the_grid) :], job)
    if draws and len(planned.rows) < draws:
        reporter.warn(f"there are only {len(planned.rows)} different points to draw")
    # Shuffle: in grid order each trial may beat all earlier ones, so that none would be stopped.
    if stop_early:
        mixed = random.Random(seed or 0).sample(planned.rows, len(planned.rows))
        planned = planned._replace(rows=mixed)
    planned = planned._replace(
        max_parallel=max_parallel, metric=job.options.metric, stops_early=stop_early
    )
    return start(job._replace(sweep=planned), None, as_json)


def _check_names(planned: Sweep, of_the_grid: Sequence[str], job: spec.Spec) -> None:
    """Raise if a swept name is unused, since the trials would all be the same."""
    unused = sweeps.unused_names(planned, job)
    missed = unused if unused == planned.names else [n for n in unused if n in of_the_grid]
    if missed:
        has_dollar = any(f"${{{missed[0]}}}" in word for word in job.program.words)
        remark = f", and ${{{missed[0]}}} is left alone" if has_dollar else ""
        raise UsageError(
            f"the job's arguments have no {{{missed[0]}}}{remark}",
            f"put it where its value belongs, as in --{missed[0]} '{{{missed[0]}}}'",
        )
    if unused:
        reporter.warn(f"the job's arguments do not use {', '.join(unused)}")
    for name in sweeps.stray_placeholders(planned, job):
        reporter.warn(f"{{{name}}} is passed on as it is: the sweep has {', '.join(planned.names)}")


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
@click.argument("arguments", metavar="[-- ARG...]", nargs=-1)
@parameters.run_options(*(name for name in BY_NAME if name != "from"))
@parameters.json_option
def resume(job: str, arguments: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Go on with a job, in a copy of its folder as it left it.

    It becomes a new job. Options override the earlier job's. Its arguments are the earlier job's,
    those after --, and any of --resume-arg. For other code, use `ferry run` with --from.
    """
    return start_again(
        job, parameters.typed(given), as_json=as_json, resume=True, arguments=arguments
    )
