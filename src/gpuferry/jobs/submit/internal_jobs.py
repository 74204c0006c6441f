"""Runs ferry's own short jobs, such as the probes that learn a cluster's drivers.

They are ordinary jobs, which are removed when they end.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import PROVE_GPU, Console
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import KILL, State
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.jobs import index, status
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit.submission import Submission
from gpuferry.plan import homes
from gpuferry.plan.config import Target
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.program import COMMAND, Program
from gpuferry.plan.spec import Spec


class Result(NamedTuple):
    report: JobReport
    stdout: str
    stderr: str

    @property
    def failure(self) -> FerryError | None:
        if self.report.state == State.SUCCEEDED:
            return None
        last_line = self.stderr.strip().rpartition("\n")[2]
        why = self.report.reason or last_line or f"status {self.report.exit_code}"
        return FerryError(why, self.report.hint)


class InternalJob(NamedTuple):
    backend: Backend
    job_id: str
    reporter: Reporter

    def result(self) -> Result:
        sinks = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        follower = Follower(self.backend.agent, self.job_id, sinks, self.reporter)
        report = follower.run(until_the_end=True)
        return Result(report, *(s.getvalue().decode(errors="replace") for s in sinks.values()))


@contextmanager
def started(
    backend: Backend,
    target: Target,
    options: Options,
    program: Program,
    reporter: Reporter,
    contents: dict[str, bytes] | None = None,
) -> Iterator[InternalJob]:
    """Start a job whose project is the files in `contents`, and remove it after the block."""
    # Skip the usual GPU check, since these jobs make their own.
    options = options._replace(env={**options.env, PROVE_GPU: "0"})
    backend.expect_job(options)
    with TemporaryDirectory(dir=files.private_folder(homes.cache_folder().resolve())) as project:
        for name, content in (contents or {}).items():
            Path(project, name).write_bytes(content)
        spec = Spec(Path(project), "", program, options, target, ())
        submission = Submission(backend, spec, Console(), reporter)
        submission.probe_nodes = probe_nodes
        job = submission.submit()
    try:
        yield InternalJob(backend, job.id, reporter)
    finally:
        with suppress(FerryError):
            backend.cancel(job.id, KILL)
            status.await_stop(job)
            discard(backend, job.id)


def discard(backend: Backend, job_id: str) -> None:
    backend.clean(only=[job_id], older_than_s=0, force=True, dry_run=False)
    index.forget(job_id)


def probe_nodes(backend: Backend, target: Target, placement: Placement, reporter: Reporter) -> None:
    """Run the placement's probe jobs, after which the backend's facts include those nodes."""
    probes = placement.probes
    reporter.say(
        f"learning, once, the driver of {' and '.join(probes)} from a short job; "
        "`driver` and `capability` in config.toml would spare the wait"
    )
    nothing, jobs, refusals = Program(COMMAND, ["true"]), [], {}
    with ExitStack() as stack:
        for label, options in probes.items():
            try:
                probe = Spec(Path(), "", nothing, options, target, ())
                least = backend.smallest_probe_options(probe)
                job = started(backend, target, least, nothing, reporter)
                jobs.append(stack.enter_context(job))
            except LinkLost:
                raise
            except FerryError as refusal:
                refusals[label] = refusal
        if not (jobs or placement.machine.driver):
            raise next(iter(refusals.values()))
        for label in refusals:  # the user's job would be refused on those nodes too
            reporter.warn(f"the scheduler gives you none of {label}, so they are not planned for")
        for each in jobs:
            if failure := each.result().failure:
                raise failure
