"""Jobs that ferry runs for its own ends: ordinary ones, which leave nothing behind."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.plan import Console
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import KILL, State
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index, status
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit.submission import Submission
from gpuferry.plan import homes
from gpuferry.plan.config import Target
from gpuferry.plan.options import Options
from gpuferry.plan.program import Program
from gpuferry.plan.spec import Spec


class Result(NamedTuple):
    report: JobReport
    stdout: str
    stderr: str

    @property
    def failure(self) -> FerryError | None:
        if self.report.state == State.SUCCEEDED:
            return None
        last_words = self.stderr.strip().rpartition("\n")[2]
        why = self.report.reason or last_words or f"status {self.report.exit_code}"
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
    """`contents` are the files of its project."""
    backend.expect_job(options)
    with TemporaryDirectory(dir=files.private_folder(homes.cache_folder().resolve())) as project:
        for name, content in (contents or {}).items():
            Path(project, name).write_bytes(content)
        spec = Spec(Path(project), "", program, options, target, ())
        job = Submission(backend, spec, Console(), reporter, proves_gpu=False).submit()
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
