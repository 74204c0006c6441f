"""What `run`, `sweep`, `rerun` and `resume` have in common.

Most imports here are late, so that the host wakes up while they load.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from gpuferry.cli.output import print_json, voice
from gpuferry.cli.shortcut import RunLine
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs.submit import launching
from gpuferry.plan import repository
from gpuferry.plan.spec import Spec, build

if TYPE_CHECKING:
    from gpuferry.jobs.submit.inputs import PreviousJob
    from gpuferry.jobs.submit.pools import Offer
    from gpuferry.jobs.submit.submission import Submission


def start_new(line: RunLine, *, as_json: bool) -> int:
    voice.tune(quiet="quiet" in line.typed, verbose="verbose" in line.typed)
    if "on" not in line.typed and "--on" in line.what:
        voice.warn(f"--on after {line.what[0]} is the job's argument; ferry's options come first")
    spec = build(*line)
    repository.ask_ahead(spec.project)
    return start(spec, None, as_json)


def start_again(
    reference: str, typed: Json, *, as_json: bool, resume: bool, only_failed: bool = False
) -> int:
    from gpuferry.jobs import index
    from gpuferry.jobs.submit import inputs

    voice.tune(quiet="quiet" in typed, verbose="verbose" in typed)
    with ExitStack() as links:
        earlier = inputs.recall(
            index.find(reference, say=voice.say), typed.get("on"), links, resume=resume
        )
        spec = inputs.what_is_left(inputs.spec_again(earlier, typed, voice), earlier, only_failed)
        if spec is None:
            voice.say(f"nothing of job {earlier.job.id} is left to run again")
            return 0
        return start(spec, earlier, as_json)


def start(spec: Spec, earlier: "PreviousJob | None", as_json: bool) -> int:
    options = spec.options
    voice.tune(quiet=options.quiet, verbose=options.verbose)
    if as_json and not (options.detach or options.dry_run):
        raise UsageError("--json needs -d or --dry-run, since stdout is the job's")
    has_console = not (options.detach or spec.sweep)
    with launching.prepared(spec, earlier, voice, has_console=has_console) as (submission, offers):
        return _submit(submission, offers[0].spec if offers else spec, as_json, offers)


def _submit(submission: "Submission", spec: Spec, as_json: bool, offers: "Sequence[Offer]") -> int:
    from gpuferry.cli.attended import attend
    from gpuferry.core.model.plan import Console

    options, backend, console = spec.options, submission.backend, submission.console
    if options.dry_run:
        from gpuferry.cli.preview import show_preview

        show_preview(submission.preview(), as_json=as_json)
        return 0
    job = submission.submit()
    if offers or not options.detach:
        voice.say(f"job {job.id} on {spec.target.name}")
    if as_json:
        from gpuferry.jobs import views

        print_json(views.as_json(job))
    elif options.detach:
        print(job.id)
    elif len(offers) > 1 and not job.is_sweep:
        from gpuferry.cli.migration import attend_on_pool

        return attend_on_pool(backend, job, console, offers)
    else:
        return attend(backend, job, Console() if job.is_sweep else console, options)
    return 0
