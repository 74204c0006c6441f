"""`gpuferry.run` and `gpuferry.Job`, which start and manage jobs from Python."""

from __future__ import annotations

import io
import os
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpuferry.api import keywords
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.errors import LinkLost
from gpuferry.core.system.records import Json
from gpuferry.jobs import control, pool_sweeps, status
from gpuferry.jobs.follow import TextSink
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.logs import LogWriter
from gpuferry.jobs.outputs import record
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.submit import launching
from gpuferry.plan import program, spec
from gpuferry.plan.options import Commands, merge

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LONGEST_POLL_S = 2


def run(
    command: str | Sequence[str | os.PathLike[str] | float], **options: Unpack[keywords.ForRun]
) -> Job:
    """Start a job as `ferry run -d` does, and return once its target has it.

    `command` is a file and its arguments, or begins with `-m` or `--`.
    """
    wanted = spec_of(command, keywords.as_options(options, Commands.API_RUN))
    with launching.prepared(wanted, None, keywords.reporter_for(wanted.options)) as (submission, _):
        return Job(submission.submit().id)


def spec_of(command: str | Sequence[object], typed: Json) -> spec.Spec:
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    kind = {"-m": program.MODULE, "--": program.COMMAND}.get(words[0] if words else "")
    return spec.build(words[1:] if kind else words, kind, typed)


class Job:
    """A handle on a job. The job keeps running after this object or this program is gone."""

    def __init__(self, reference: str) -> None:
        """`reference` is an id, a unique prefix, or a name or `latest` in the current project."""
        reporter = ConsoleReporter()  # until the job's own options are known
        self._known = status.find(reference, reporter)
        self._options = merge(self._known.options or {})
        self._reporter = keywords.reporter_for(self._options)
        self._quiet_reporter = ConsoleReporter(quiet=True)

    def __repr__(self) -> str:
        return f"gpuferry.Job({self.id!r})"

    @property
    def id(self) -> str:
        return self._known.id

    @property
    def state(self) -> str:
        """The state that `ferry ls` shows now, or the last known if the host is out of reach."""
        report = self._refresh().report
        return str(report.state if report else State.PREPARING)

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the end, fetch the outputs, and return the exit status of `ferry wait`.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        began = time.monotonic()
        while timeout is not None and self._refresh().is_active:
            if (waited_s := time.monotonic() - began) >= timeout:
                raise TimeoutError(f"job {self.id} has not ended after {timeout:g} s")
            time.sleep(min(0.05 + waited_s / 10, _LONGEST_POLL_S, timeout - waited_s))
        self._known, exit_status, _ = control.wait(self._find(), self._options, self._reporter)
        return exit_status

    def logs(self, *, follow: bool = False) -> str:
        """Return the job's stdout so far, followed by its stderr.

        With `follow`, print both as they are written, and return once the job has ended.
        """
        kept = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        printed = {name: TextSink(getattr(sys, name), copy) for name, copy in kept.items()}
        # Stay quiet unless following, since callers poll this method.
        reporter = self._reporter if follow else self._quiet_reporter
        LogWriter(printed if follow else kept, reporter, follow=follow).write(self._find())
        return "".join(log.getvalue().decode(errors="replace") for log in kept.values())

    def pull(self, *globs: str, to: str | os.PathLike[str] | None = None) -> Path:
        """Fetch what the job has written, also while it runs, and return the folder."""
        job, folder = self._find(), os.path.expanduser(to) if to else self._options.to
        pulled = control.pull(job, folder, globs, self._reporter)
        control.require_all_fetched(pulled, job)
        return pulled.folder

    def cancel(self, *, kill: bool = False) -> None:
        """Stop the job as `ferry cancel` does. Its outputs are kept."""
        job = self._find()
        asked, failures = control.ask_to_stop(job, KILL if kill else CANCEL, self._reporter)
        self._known = control.await_stop(job, asked, self._reporter)
        if failures:
            raise failures[0]

    def _find(self) -> KnownJob:
        """Look the job up anew, since another program may have moved or cleaned it."""
        job = status.find(self.id, self._reporter)
        # The index has no report for a trial, so keep the last one.
        self._known = job._replace(report=job.report or self._known.report)
        return self._known

    def _refresh(self) -> KnownJob:
        with suppress(LinkLost):  # the last known state will do
            self._find()
        parts = pool_sweeps.parts_of(self._known)
        self._known = pool_sweeps.whole(status.refresh(parts, self._reporter) or parts)
        record.require_report(self._known)
        return self._known
