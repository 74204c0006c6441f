"""`gpuferry.run` and `gpuferry.Job`, which start and manage jobs from Python."""

from __future__ import annotations

import io
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpuferry.api import keywords
from gpuferry.backends.base import Backend
from gpuferry.core.model.state import CANCEL, KILL, State
from gpuferry.core.system.records import Json
from gpuferry.jobs import connections, ending, failover, index, migration, status
from gpuferry.jobs.follow import Follower, TextSink, await_end
from gpuferry.jobs.outputs import prefetching, record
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
    """A job, which goes on whatever becomes of this object and this program."""

    def __init__(self, reference: str) -> None:
        """`reference` is an id, a unique prefix, or a name or `latest` in the current project."""
        reporter = ConsoleReporter()  # until the job's own options are known
        self._known = migration.try_to_settle(index.find(reference, say=reporter.say), reporter)
        self._options = merge(self._known.options or {})
        self._reporter = keywords.reporter_for(self._options)

    def __repr__(self) -> str:
        return f"gpuferry.Job({self.id!r})"

    @property
    def id(self) -> str:
        return self._known.id

    @property
    def state(self) -> str:
        """The state that `ferry ls` shows now, or the last known if the host is out of reach."""
        [self._known] = status.refresh([self._known], self._reporter) or [self._known]
        return str(self._known.report.state if self._known.report else State.PREPARING)

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the end, fetch the outputs, and return the exit status of `ferry wait`.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        if self._known.is_cleaned:
            return ending.exit_status_of_cleaned(self._known, self._reporter)
        began = time.monotonic()
        while timeout is not None and self.state and self._known.is_active:
            if (waited_s := time.monotonic() - began) >= timeout:
                raise TimeoutError(f"job {self.id} has not ended after {timeout:g} s")
            time.sleep(min(0.05 + waited_s / 10, _LONGEST_POLL_S, timeout - waited_s))
        with self._connect() as backend:
            notes = self._reporter if self._known.is_active else None
            with prefetching.in_background(
                backend.agent, self._known, self._options, self._reporter
            ):
                self._known = await_end(backend.agent, self._known, notes)
            return ending.conclude(backend.agent, self._known, self._options, self._reporter)

    def logs(self, *, follow: bool = False) -> str:
        """Return the job's stdout so far, followed by its stderr.

        With `follow`, print both as they are written, and return once the job has ended.
        """
        kept = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        sinks = {name: TextSink(getattr(sys, name), copy) for name, copy in kept.items()}
        if saved := record.with_logs(self._known):
            saved.replay(sinks if follow else kept)
        else:
            with self._connect() as backend:
                follower = Follower(backend.agent, self.id, sinks if follow else kept, None)
                self._known = index.update(self._known, follower.run(until_the_end=follow))
                if not self._known.is_active:
                    record.try_to_fetch(backend.agent, self._known, self._reporter)
        return "".join(log.getvalue().decode(errors="replace") for log in kept.values())

    def pull(self, *globs: str, to: str | os.PathLike[str] | None = None) -> Path:
        """Fetch what the job has written, also while it runs, and return the folder."""
        folder = os.path.expanduser(to) if to else self._options.to
        with self._connect() as backend:
            pulled = ending.pull_on_request(
                backend.agent, self._known, folder, globs, self._reporter
            )
        ending.require_all_fetched(pulled, self._known)
        return pulled.folder

    def cancel(self, *, kill: bool = False) -> None:
        """Stop it as `ferry cancel` does. Its outputs stay."""
        with self._connect() as backend:
            backend.cancel(self.id, KILL if kill else CANCEL)
        self._known = status.await_stop(self._known)

    def _connect(self) -> Backend:
        if self._known.pool:
            self._known = failover.by_any_host(self._known)
        return connections.connect(self._known.target, self._reporter)
