"""What `run`, `rerun` and `resume` have in common.

Most imports here come after `connect`, so that the host wakes up while they load.
"""

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from gpuferry import backends
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.agent.records import Json
from gpuferry.cli.output import print_json, voice
from gpuferry.cli.shortcut import RunLine
from gpuferry.plan.spec import Spec, build

if TYPE_CHECKING:
    from gpuferry.backends.base import Backend
    from gpuferry.jobs.orders import Precedent


def start_new(line: RunLine, *, as_json: bool) -> int:
    voice.tune(quiet="quiet" in line.typed, verbose="verbose" in line.typed)
    if "on" not in line.typed and "--on" in line.what:
        voice.warn(f"--on after {line.what[0]} is the job's argument; ferry's options come first")
    return _start(build(*line), None, as_json)


def start_again(reference: str, typed: Json, *, as_json: bool, resume: bool) -> int:
    from gpuferry.jobs import index, orders

    with ExitStack() as links:
        earlier = orders.recall(index.find(reference), typed.get("on"), links, resume=resume)
        return _start(orders.spec_again(earlier, typed, voice), earlier, as_json)


def _start(spec: Spec, earlier: "Precedent | None", as_json: bool) -> int:
    options = spec.options
    voice.tune(quiet=options.quiet, verbose=options.verbose)
    if as_json and not (options.detach or options.dry_run):
        raise UsageError("--json needs -d or --dry-run, since stdout is the job's")
    with backends.connect(spec.target) as backend:
        backend.storage.on_trouble = voice.say
        if not options.dry_run:
            backend.expect_job()
        return _submit(backend, spec, earlier, as_json)


def _submit(backend: "Backend", spec: Spec, earlier: "Precedent | None", as_json: bool) -> int:
    from gpuferry.agent.jobs import KILL
    from gpuferry.agent.plan import Console
    from gpuferry.cli.attended import attend
    from gpuferry.jobs import terminal
    from gpuferry.jobs.submit import Submission

    options = spec.options
    console = Console() if options.detach else terminal.describe()
    submission = Submission(backend, spec, console, voice, earlier)
    if options.dry_run:
        from gpuferry.cli.preview import show_preview

        show_preview(submission.preview(), as_json=as_json)
        return 0
    try:
        job = submission.submit()
    except KeyboardInterrupt:
        if submission.sent and backend.storage.has_connected:  # the host may have taken it
            backend.storage.on_trouble = lambda _: None
            with suppress(FerryError):
                backend.cancel(submission.sent.id, KILL)
        raise
    if not options.detach:
        voice.say(f"job {job.id} on {spec.target.name}")
        return attend(backend, job, console, options)
    if as_json:
        from gpuferry.cli import views

        print_json(views.as_json(job))
    else:
        print(job.id)
    return 0
