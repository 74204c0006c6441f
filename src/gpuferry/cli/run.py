"""`ferry run`, and the start of a job, which `sweep`, `rerun` and `resume` share with it.

Most imports here are late, so that they load while the host answers.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, reporter
from gpuferry.core.model.plan import Console
from gpuferry.core.system.errors import FerryError, LinkLost, UsageError
from gpuferry.core.system.quantities import first_few
from gpuferry.core.system.records import Json
from gpuferry.jobs.submit import launching
from gpuferry.plan.options import Commands
from gpuferry.plan.spec import Spec, build

if TYPE_CHECKING:
    from gpuferry.jobs.index import KnownJob
    from gpuferry.jobs.submit.inputs import PreviousJob
    from gpuferry.jobs.submit.pools import Offer
    from gpuferry.jobs.submit.submission import Submission


@click.command(cls=parameters.WhatCommand)
@parameters.options_of(Commands.RUN)
@parameters.json_option
@parameters.what_parameters
def run(what: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Run a job: a .py, .sh, .ipynb or .cu file, an executable, -m MODULE, or -- COMMAND.

    Ferry's options come before WHAT; everything after it is the job's. Ctrl-C interrupts the job,
    and Ctrl-\\ leaves it running. What it writes lands in ferry-runs/latest.
    """
    typed = parameters.typed(given)
    if "on" not in typed and "--on" in what:
        reporter.warn(f"--on after {what[0]} is the job's argument; ferry's options come first")
    return start(build(what, parameters.kind_of(given), typed), None, as_json)


def start_again(
    reference: str,
    typed: Json,
    *,
    as_json: bool,
    resume: bool,
    only_failed: bool = False,
    arguments: Sequence[str] = (),
) -> int:
    """Start a new job from an earlier one, and return ferry's exit status."""
    from gpuferry.jobs import status
    from gpuferry.jobs.submit import inputs

    with ExitStack() as links:
        earlier = inputs.load_previous(
            status.find(reference, reporter), typed.get("on"), links, resume=resume
        )
        spec = inputs.what_is_left(
            inputs.spec_again(earlier, typed, reporter), earlier, only_failed
        )
        if spec is None:
            reporter.say(f"nothing of job {earlier.job.id} is left to run again")
            return 0
        _warn_of_edits(earlier.job._replace(code=earlier.plan.cargo.code, report=earlier.report))
        _warn_of_changed_data(earlier.job)
        program = spec.program._replace(words=[*spec.program.words, *arguments])
        return start(spec._replace(program=program), earlier, as_json)


def _warn_of_edits(job: "KnownJob") -> None:
    """Warn if the project has changed since the job, because the job's old code runs again."""
    from gpuferry.jobs import code_store
    from gpuferry.jobs.submit import inputs

    with suppress(FerryError, OSError), code_store.opened(job) as sent:
        if job.project and (
            edited := code_store.changed_paths(sent.entries, inputs.project_now(job)[0])
        ):
            reporter.warn(
                f"this runs the code of job {job.id}, without your changes to "
                f"{first_few(edited)}; ferry diff {job.id} shows them"
            )


def _warn_of_changed_data(job: "KnownJob") -> None:
    """Warn if a `--data` path has changed since the job, because its old data is used again."""
    from gpuferry.plan.data_sets import DataSet

    if not (job.project and job.options and job.data):
        return
    for path, digest in job.data.items():
        with suppress(FerryError, OSError):
            reading = partial(reporter.progress, "reading")
            now = DataSet(Path(job.project), path, job.options.get("env_file", ()), reading)
            if now.summary.digest != digest:
                reporter.warn(
                    f"this runs with the data of job {job.id}, without your changes to {path}; "
                    "ferry run sends them"
                )


def start(spec: Spec, earlier: "PreviousJob | None", as_json: bool) -> int:
    """Submit the job, follow it unless it is detached, and return ferry's exit status."""
    options = spec.options
    reporter.tune(quiet=options.quiet, verbose=options.verbose)
    if as_json and not (options.detach or options.dry_run):
        raise UsageError("--json needs -d or --dry-run, since stdout is the job's")
    is_attached = not (options.detach or spec.sweep)
    with launching.prepared(spec, earlier, reporter, is_attached=is_attached) as (
        submission,
        offers,
    ):
        return _submit(submission, offers[0].spec if offers else spec, as_json, offers)


def _submit(submission: "Submission", spec: Spec, as_json: bool, offers: "Sequence[Offer]") -> int:
    from gpuferry.cli.foreground import attend, attend_on_pool, attend_parts

    options, backend, console = spec.options, submission.backend, submission.console
    if options.dry_run:
        from gpuferry.cli.preview import show_preview

        show_preview(submission.preview(), as_json=as_json)
        return 0
    try:
        job = submission.submit()
    except FerryError as error:
        if submission.sent and not isinstance(error, LinkLost):
            from gpuferry.jobs.ending import show_host_errors

            show_host_errors(backend.agent, submission.sent.submitted, reporter)
        raise
    if offers or not options.detach:
        reporter.say(f"job {job.id} on {spec.target.name}")
    if as_json:
        from gpuferry.jobs import pool_sweeps, views

        print_json(views.as_json(pool_sweeps.whole(pool_sweeps.parts_of(job))))
    elif options.detach:
        print(job.id)
    elif job.last_report.parts:
        return attend_parts(job, options)
    elif len(offers) > 1 and not job.is_sweep:
        return attend_on_pool(backend, job, console, offers)
    else:
        return attend(backend, job, Console() if job.is_sweep else console, options)
    return 0
