"""What `run`, `rerun` and `resume` do once they have a spec."""

from contextlib import ExitStack, suppress

from gpuferry import backends
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.agent.jobs import KILL
from gpuferry.agent.plan import Console
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.attended import attend
from gpuferry.cli.output import print_json, voice
from gpuferry.jobs import orders, terminal
from gpuferry.jobs.orders import Precedent
from gpuferry.jobs.submit import Submission
from gpuferry.plan.spec import Spec


def start(spec: Spec, *, as_json: bool, earlier: Precedent | None = None) -> int:
    options = spec.options
    parameters.adopt_voice(options)
    if as_json and not (options.detach or options.dry_run):
        raise UsageError("--json needs -d or --dry-run, since stdout is the job's")
    console = Console() if options.detach else terminal.describe()
    with backends.connect(spec.target) as backend:
        backend.storage.on_trouble = voice.say
        submission = Submission(backend, spec, console, voice, earlier)
        if options.dry_run:
            from gpuferry.cli.preview import show_preview

            show_preview(submission.preview(), as_json=as_json)
            return 0
        try:
            job = submission.submit()
        except KeyboardInterrupt:
            _withdraw(backend, submission)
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


def start_again(reference: str, given: Json, *, as_json: bool, resume: bool) -> int:
    with ExitStack() as links:
        earlier = orders.recall(parameters.find_job(reference, None), links, resume=resume)
        spec = orders.spec_again(earlier, parameters.typed(given), voice)
        return start(spec, as_json=as_json, earlier=earlier)


def _withdraw(backend: Backend, submission: Submission) -> None:
    """After Ctrl-C, the host may have taken the job all the same."""
    if submission.sent and backend.storage.has_connected:
        with suppress(FerryError):
            backend.cancel(submission.sent.id, KILL)
