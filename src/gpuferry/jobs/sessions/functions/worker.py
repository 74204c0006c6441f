"""The client's side of one worker, a job that makes one remote call at a time."""

import codecs
import json
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.plan import DEFAULT_GRACE_S
from gpuferry.core.model.state import State
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import ending
from gpuferry.jobs.outputs import record
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.sessions import serving
from gpuferry.jobs.sessions.functions.inheritance import Inheritance, Retired, RetiredWorkers
from gpuferry.jobs.sessions.functions.packages import WorkerPackages, installed_versions
from gpuferry.jobs.sessions.functions.pickling import Pickled
from gpuferry.jobs.sessions.functions.snapshots import Snapshot, SnapshotPacker, changes_between
from gpuferry.jobs.sessions.serving import Session
from gpuferry.jobs.submit.submission import Submission
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services import functions as service
from gpuferry.runtime.services.syncing import CODE, Changes
from gpuferry.runtime.services.wire import Wire, WireDead

_PYTHON = "{}.{}".format(*sys.version_info)
_WAKING_S = 0.2


class RemoteTraceback(Exception):
    """The cause of an exception that a remote function raised. Its text is the traceback there."""


class Call(NamedTuple):
    function: Pickled
    slot: str | None  # the name under which a worker may keep the function, with its globals
    arguments: Pickled
    folder: str  # the caller's working folder, relative to the project
    search_path: list[str]
    needs: WorkerPackages
    snapshot: Snapshot
    future: Future[Any]


def check_python(spec: Spec) -> None:
    wanted = spec.options.python
    is_version = "python" in spec.typed and not spec.options.has_own_interpreter
    if is_version and not f"{wanted}.".startswith(f"{_PYTHON}."):
        raise _other_python(f"python={wanted!r}")


@contextmanager
def started(
    spec: Spec,
    first: Call,
    retired: RetiredWorkers,
    reporter: ConsoleReporter,
    is_wanted: Callable[[], bool],
) -> Iterator["Worker | None"]:
    """Start a worker for this call. Yield None if it was no longer wanted before it was ready."""
    options, preferred = spec.options, []
    if not options.has_own_interpreter:
        extras = [*sorted(first.needs.requirements), *options.with_]
        options, preferred = options._replace(python=_PYTHON, with_=extras), installed_versions()

    def adjust(submission: Submission) -> None:
        submission.preferred = preferred
        submission.new_packer = lambda: SnapshotPacker(
            first.snapshot, inheritance.sources, reporter
        )
        submission.inherited = inheritance.digest

    with ExitStack() as job:
        with retired.inheritance_for(first.snapshot) as inheritance:
            if inheritance.workers:  # the retired workers' files already include those of `from_`
                options = options._replace(from_=None)
            spec = spec._replace(options=options)
            session = job.enter_context(serving.started(spec, reporter, adjust))
        if (details := session.details(is_wanted)) is None:
            session.stop()
            with suppress(FerryError):
                session.discard()
            yield None
        elif (theirs := "{}.{}".format(*details["python"])) != _PYTHON:
            raise _other_python(f"{options.python}, which is {theirs},")
        else:
            yield Worker(session, spec, first, retired, inheritance, reporter)


class Worker:
    """Sends calls and file changes to a running worker, and turns its replies into results."""

    def __init__(
        self,
        session: Session,
        spec: Spec,
        first: Call,
        retired: RetiredWorkers,
        inheritance: Inheritance,
        reporter: ConsoleReporter,
    ) -> None:
        self.packages = first.needs
        self._session = session
        self._options = options = spec.options
        self._grace_s = DEFAULT_GRACE_S if options.grace is None else options.grace
        self._folder = spec.folder
        self._retired = retired
        self._predecessors = inheritance.workers
        self._reporter = reporter
        self._snapshot = first.snapshot  # the snapshot that the working copy was last updated to
        # Inherited files, less those that the user has changed since.
        self._inherited = dict(inheritance.files)
        self._made_by_setup = self._outputs() if options.setup else {}
        self._wire = session.connect(Wire(service.PATIENCE_S))
        self._kept: dict[str, str] = {}  # the hash of what is in each slot
        self._has_died = self._has_refused = False
        self._refusal: FerryError | None = None  # set if the worker's refusal must fail a call
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            service.STDOUT: ("stdout", decoder("replace")),
            service.STDERR: ("stderr", decoder("replace")),
        }
        self._wire.send(service.SETTINGS + pickle.dumps((list(options.data), self._grace_s)))

    def is_usable(self) -> bool:
        """Say whether the worker can take another call, and pass on what it has printed since."""
        with suppress(FerryError):
            self._next_result(0)
        # Let the next call raise a pending refusal, or workers might be replaced without end.
        return not self._has_died and (not self._has_refused or bool(self._refusal))

    def make(self, call: Call, is_abandoned: Callable[[], bool]) -> None:
        """Settle the call's future, unless the worker has used a file that was edited since."""
        earlier = self._snapshot
        try:
            changes = changes_between(earlier, call.snapshot, self._inherited)
            self._send_changes(changes, call.snapshot, is_abandoned)
            self._send(call, has_changes=bool(changes))
            self._note_update(call.snapshot, changes)
            was_interrupted = False
            while (reply := self._next_result(_WAKING_S)) is None and not self._has_refused:
                if is_abandoned() and not was_interrupted:
                    was_interrupted = True
                    self._wire.send(service.INTERRUPT)
            if reply is None:
                self._snapshot = earlier
                refusal, self._refusal = self._refusal, None
                if refusal:
                    raise refusal
                return
            has_returned, content, traceback = pickle.loads(reply)
            if not has_returned:
                raise self._exception(content, traceback)
            if call.slot:
                self._kept[call.slot] = files.digest_of(call.function.content)
            value = pickle.loads(content)
        except WireDead:
            call.future.set_exception(self._loss())
        except BaseException as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(value)

    def retire(self, *, is_last: bool) -> None:
        """End the job and fetch its outputs. Remove the job if it has none and did not die.

        A worker that inherited files stays until the next has retired, since it may have deleted
        some of them.
        """
        session = self._session
        with suppress(WireDead):
            self._wire.send(service.GOODBYE)
            session.has_ended.wait(self._grace_s + 5)
        session.stop(5)
        retired = Retired(session.job, self._snapshot.trees[CODE], self._made_by_setup)
        unneeded = self._retired.replace(self._predecessors, retired)
        if not session.has_ended.is_set():
            job = session.job
            self._reporter.warn(
                f"job {job.id} does not answer; ferry pull {job.id} fetches its files"
            )
            return
        agent, has_outputs = session.backend.agent, bool(self._outputs())
        if has_outputs and not self._options.no_pull:
            ending.fetch_outputs(agent, session.job, self._options, self._reporter)
        if has_outputs or self._has_died:
            record.try_to_fetch(agent, session.job, self._reporter)
        elif is_last or not self._predecessors:
            self._retired.remove(retired)
            session.discard()
        else:
            retired.is_disposable = True
        for earlier in unneeded:
            earlier.discard()

    def _outputs(self) -> Tree:
        return self._session.backend.agent.outputs(self._session.job.id).entries

    def _send_changes(
        self, changes: Changes, snapshot: Snapshot, is_abandoned: Callable[[], bool]
    ) -> None:
        """Send the changes, even if none: they replace those of a call that was broken off."""
        self._wire.send(service.CHANGES + json.dumps(changes).encode())
        entries = [after for rows in changes.values() for _, _, after in rows if after]
        sizes = {entry.content: entry.size for entry in entries if entry.kind == tree.FILE}
        with self._reporter.progress("sending", sum(sizes.values())) as advance:
            for digest in sizes:
                for chunk in snapshot.read(digest):
                    self._next_result(0)
                    if self._has_refused:
                        return
                    if is_abandoned():
                        raise CancelledError
                    self._wire.send(service.CONTENT + digest.encode() + chunk)
                    advance(len(chunk))

    def _note_update(self, snapshot: Snapshot, changes: Changes) -> None:
        self._snapshot = snapshot
        for path, _, _ in changes.get(CODE, ()):
            self._inherited.pop(path, None)

    def _send(self, call: Call, *, has_changes: bool) -> None:
        # `make` restores the entry once the call's return shows that the worker has the function.
        kept = self._kept.pop(call.slot or "", None)
        is_new = not kept or kept != files.digest_of(call.function.content)
        request = {
            "slot": call.slot,
            "function": call.function.content if is_new else b"",
            "arguments": call.arguments.content,
            "sources": {**(call.function.sources if is_new else {}), **call.arguments.sources},
            "folder": None if call.folder == self._folder else call.folder,
            "path": call.search_path,
            "has_changes": has_changes,
        }
        self._folder = call.folder
        self._wire.send(service.CALL + pickle.dumps(request))

    def _next_result(self, timeout_s: float) -> bytes | None:
        """Return the next result, or None after the time-out or any output.

        Returning after output lets the caller notice an interrupt during a flood of it.
        """
        try:
            while message := self._wire.receive(timeout_s):
                kind, content = message[:1], message[1:]
                if kind == service.RESULT:
                    return content
                if kind == service.DEATH:
                    raise self._death(int(content))
                self._take_in(kind, content)
                if timeout_s:
                    break
        except WireDead:
            raise self._loss() from None
        return None

    def _take_in(self, kind: bytes, content: bytes) -> None:
        job = self._session.job
        if kind == service.STALE:
            self._has_refused = True
            self._reporter.say(f"starting a new worker, since {os.fsdecode(content)} has changed")
        elif kind == service.UNWRITABLE:
            self._has_refused = True
            self._refusal = FerryError(
                f"could not update the project on {job.target.name}: {os.fsdecode(content)}",
                "ferry clean, if the disk there is full; the next call gets a new worker",
            )
        elif kind == service.SET_ASIDE:
            path, new_path = pickle.loads(content)
            self._reporter.warn(
                f"you changed {path}, which job {job.id} wrote; its own is {new_path}"
            )
        else:
            name, decoder = self._streams[kind]
            with suppress(OSError, ValueError):
                print(decoder.decode(content), end="", file=getattr(sys, name), flush=True)

    def _exception(self, content: bytes, traceback: str) -> BaseException:
        error: BaseException
        try:
            error = pickle.loads(content)
        except Exception:  # the exception cannot be pickled, or only the worker has its class
            error = FerryError(f"the function raised {traceback.strip().splitlines()[-1]}")
        place = f"job {self._session.job.id} on {self._session.job.target.name}"
        error.__cause__ = RemoteTraceback(f"in {place}\n{traceback.rstrip()}")
        return error

    def _death(self, exit_code: int) -> FerryError:
        self._has_died, job = True, self._session.job
        if self._session.has_ended.wait(0.2 if exit_code != -signal.SIGTERM else 15):
            report = self._session.job.last_report
            if report.reason or report.state != State.FAILED:
                return self._session.failure()
        how = f"exit status {exit_code}" if exit_code >= 0 else signal.Signals(-exit_code).name
        why = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
        message = f"the worker on {job.target.name} died with {how}{why}"
        return FerryError(message, f"ferry logs {job.id}; the next call gets a new worker")

    def _loss(self) -> FerryError:
        self._has_died = True
        if self._wire.silence_s < service.PATIENCE_S and self._session.has_ended.wait(15):
            return self._session.failure()
        host = self._session.job.target.name
        return FerryError(f"lost the worker on {host}", "gpuferry.run for work that must survive")


def _other_python(what: str) -> UsageError:
    return UsageError(f"{what} cannot run functions from Python {_PYTHON}", "leave `python` out")
