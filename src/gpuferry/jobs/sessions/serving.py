"""Starts a shell, notebook or worker as a job, and keeps the client connected to it."""

import io
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuferry.backends.base import Backend
from gpuferry.core.model.state import CANCEL, State
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs.follow import Follower, await_end
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import internal_jobs, launching
from gpuferry.jobs.submit.submission import Submission
from gpuferry.plan import spec as specs
from gpuferry.plan.options import OPTIONS, Commands, taken_by
from gpuferry.plan.program import SERVICE, Program
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services.listening import MAIN, in_background
from gpuferry.runtime.services.wire import Wire

_USUAL_IDLE_S = 1800
_WAKING_S = 0.2
_STOPPING_S = 15


def spec_for(service: str, typed: Json) -> Spec:
    """Return the spec for a service, without the configured options that suit only other jobs."""
    spec = specs.without_program(typed)
    taken = taken_by(Commands.SESSION)
    options = spec.options.without(*(option for option in OPTIONS if option.name not in taken))
    return spec._replace(program=Program(SERVICE, [service]), options=options)


def with_idle_limit(spec: Spec) -> Spec:
    limit = f"{spec.options.idle or _USUAL_IDLE_S:g}"
    return spec._replace(program=spec.program._replace(words=[*spec.program.words, limit]))


@contextmanager
def started(
    spec: Spec, reporter: Reporter, adjust: Callable[[Submission], None] = lambda _: None
) -> Iterator["Session"]:
    """Start the job, and stop it after the block unless the session has been detached."""
    with launching.prepared(spec, None, reporter) as (submission, _):
        adjust(submission)
        session = Session(submission.backend, submission.submit(), reporter)
        reporter.say(f"job {session.job.id} on {session.job.target.name}")
        try:
            yield session
        finally:
            if not session.is_detached:
                session.stop()


class Session:
    """The client's handle on a job that runs a service: a shell, a notebook or a worker."""

    def __init__(self, backend: Backend, job: KnownJob, reporter: Reporter | None) -> None:
        """`reporter` gets the job's notes."""
        self.backend = backend
        self.job = job
        self.is_detached = False
        self.has_ended = threading.Event()
        self._wire: Wire | None = None
        in_background(self._follow, reporter)

    def details(self, is_wanted: Callable[[], bool] = lambda: True) -> Json | None:
        """Wait for the service, and return its description. Return None if no longer wanted."""
        answers: list[Json | FerryError] = []

        def ask() -> None:
            try:
                answers.append(self.backend.link.persist(self._greeting, math.inf))
            except FerryError as error:
                answers.append(error)

        asker = in_background(ask)
        while not answers:
            asker.join(_WAKING_S)
            if not (answers or is_wanted()):
                return None
        if isinstance(answers[0], FerryError):
            raise self.failure() if self.has_ended.wait(30) else answers[0]
        return answers[0]

    def dial(self, name: str = MAIN) -> tuple[Json, Channel]:
        """Return the service's details, and a channel that is joined to it."""
        channel = self.backend.agent.open_service(self.job.id, name)
        details = next(iter(channel))
        assert isinstance(details, dict)
        return details, channel

    def connect(self, wire: Wire, name: str = MAIN) -> Wire:
        """Keep the wire connected for as long as it lives. It is closed when the service ends."""
        self._wire = wire

        def carry() -> None:
            if not wire.is_dead:
                with self.dial(name)[1] as channel:
                    wire.carry(_ChannelSocket(channel))

        def keep_up() -> None:
            with suppress(FerryError):
                while not wire.is_dead:
                    self.backend.link.persist(carry, math.inf, longest_backoff_s=1)
            wire.close()

        in_background(keep_up)
        return wire

    def start_shell(self) -> str:
        """Start a shell beside the job's program, and return the name of its service."""
        name = f"shell-{os.urandom(4).hex()}"
        self.backend.agent.start_shell(self.job.id, name)
        return name

    def failure(self) -> FerryError:
        """Return the error that says why the job has ended."""
        stderr, report = io.BytesIO(), self.job.last_report
        follower = Follower(self.backend.agent, self.job.id, {"stderr": stderr}, None)
        with suppress(FerryError):
            follower.run(until_the_end=False)
        said = stderr.getvalue().decode(errors="replace").strip()
        if said.startswith("error: ") or "\nerror: " in said:
            message, _, hint = said.rpartition("error: ")[2].partition("\n  try: ")
            return FerryError(message, hint or None)
        last_line = said.rpartition("\n")[2] if report.state == State.FAILED else None
        why = report.reason or last_line or f"it is {report.state}"
        hint = report.hint or f"ferry logs {self.job.id}"
        return FerryError(f"job {self.job.id} on {self.job.target.name} has ended: {why}", hint)

    def stop(self, patience_s: float | None = None) -> None:
        """Cancel the job, and wait for its end; by default, for as long as its grace allows.

        If the host does not answer in time, the service is left to notice that its client is gone.
        """

        def ask() -> None:
            with suppress(FerryError):
                self.backend.cancel(self.job.id, CANCEL)

        if not self.has_ended.is_set():
            self.backend.link.on_trouble = lambda _: None
            in_background(ask)
            has_ended = self.has_ended.wait(patience_s or _STOPPING_S)
            if not (has_ended or patience_s) and self.backend.link.is_up:
                self.has_ended.wait(self.job.report.grace_s if self.job.report else 0)
        if self._wire:
            self._wire.close()

    def discard(self) -> None:
        """Remove a job that has ended, and that the user has no reason to look at."""
        internal_jobs.discard(self.backend, self.job.id)

    def _greeting(self) -> Json:
        details, channel = self.dial()
        with channel:
            return details

    def _follow(self, reporter: Reporter | None) -> None:
        with suppress(FerryError):
            self.job = await_end(self.backend.agent, self.job, reporter)
            self.has_ended.set()


class _ChannelSocket:
    """Makes a channel look like the socket that a `Wire` expects."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._items = iter(channel)

    def sendall(self, data: bytes) -> None:
        try:
            self._channel.send_bytes(data)
        except FerryError:
            raise BrokenPipeError from None

    def recv(self, _: int) -> bytes:
        with suppress(FerryError):
            if isinstance(item := next(self._items, None), bytes):
                return item
        return b""

    def shutdown(self, _: int) -> None:
        self._channel.abort(FerryError("the client has closed its connection to the service"))
