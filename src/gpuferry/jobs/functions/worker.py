"""One worker, from the client's side: a job that makes one call at a time."""

import codecs
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gpuferry.agent import files
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.jobs import ending, sessions
from gpuferry.jobs.functions.pickling import Pickled
from gpuferry.jobs.functions.surroundings import Surroundings, installed_versions
from gpuferry.jobs.sessions import Session
from gpuferry.jobs.voice import Voice
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services import functions as service
from gpuferry.runtime.services.wire import Wire, WireDead

_PYTHON = "{}.{}".format(*sys.version_info)
_WAKING_S = 0.2


class RemoteTraceback(Exception):
    """The cause of an exception that a remote function raised. Its text is the traceback there."""


class Call(NamedTuple):
    function: Pickled
    slot: str | None  # under which a worker may keep the function, with its globals
    arguments: Pickled
    search_path: list[str]
    needs: Surroundings
    future: Future[Any]


def check_python(spec: Spec) -> None:
    wanted = spec.options.python
    is_version = "python" in spec.typed and not spec.options.has_own_interpreter
    if is_version and not f"{wanted}.".startswith(f"{_PYTHON}."):
        raise _other_python(f"python={wanted!r}")


@contextmanager
def started(
    spec: Spec, surroundings: Surroundings, voice: Voice, is_wanted: Callable[[], bool]
) -> Iterator["Worker | None"]:
    """None if it was no longer wanted before it was ready."""
    options, preferred = spec.options, []
    if not options.has_own_interpreter:
        extras = [*sorted(surroundings.requirements), *options.with_]
        options, preferred = options._replace(python=_PYTHON, with_=extras), installed_versions()
    with sessions.started(spec._replace(options=options), voice, preferred) as session:
        if (details := session.details(is_wanted)) is None:
            session.stop()
            with suppress(FerryError):
                session.discard()
            yield None
        elif (theirs := "{}.{}".format(*details["python"])) != _PYTHON:
            raise _other_python(f"{options.python}, which is {theirs},")
        else:
            worker = Worker(session, surroundings)
            yield worker
            worker.retire(spec, voice)


class Worker:
    def __init__(self, session: Session, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self._session = session
        self._wire = session.connect(Wire(service.PATIENCE_S))
        self._kept: dict[str, str] = {}  # the hash of what is in each slot
        self._read_there: list[str] = []
        self._has_died = False
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            service.STDOUT: ("stdout", decoder("replace")),
            service.STDERR: ("stderr", decoder("replace")),
        }

    def is_alive(self) -> bool:
        """Between calls. Passes on what has been printed since."""
        with suppress(FerryError):
            self._next_result(0)
        return not self._has_died

    def has_read_an_edited_file(self) -> bool:
        job = self._session.job
        for path in self._read_there:
            with suppress(OSError):
                if os.stat(os.path.join(job.project or "", path)).st_ctime > job.submitted:
                    return True
        return False

    def make(self, call: Call, is_abandoned: Callable[[], bool]) -> None:
        try:
            self._send(call)
            was_interrupted = False
            while (reply := self._next_result(_WAKING_S)) is None:
                if is_abandoned() and not was_interrupted:
                    was_interrupted = True
                    self._wire.send(service.INTERRUPT)
            has_returned, content, traceback, opened = pickle.loads(reply)
            self._read_there += opened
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

    def retire(self, spec: Spec, voice: Voice) -> None:
        """Fetch what it wrote. If it wrote nothing, and did not die, no trace of it stays."""
        session, options = self._session, spec.options
        with suppress(WireDead):
            self._wire.send(service.GOODBYE)
            session.has_ended.wait(10)
        session.stop(5)
        if not session.has_ended.is_set():
            return
        if not session.backend.storage.call("outputs", job=session.job.id)["entries"]:
            if not self._has_died:
                session.discard()
        elif not options.no_pull:
            ending.fetch_outputs(session.backend.storage, session.job, options, voice)

    def _send(self, call: Call) -> None:
        kept = self._kept.pop(call.slot or "", None)  # until this call shows that it has arrived
        is_new = not kept or kept != files.digest_of(call.function.content)
        request = {
            "slot": call.slot,
            "function": call.function.content * is_new,
            "arguments": call.arguments.content,
            "sources": {**(call.function.sources if is_new else {}), **call.arguments.sources},
            "path": call.search_path,
        }
        self._wire.send(service.CALL + pickle.dumps(request))

    def _next_result(self, timeout_s: float) -> bytes | None:
        """None also after output, so that the caller can look up during a flood of it."""
        try:
            while message := self._wire.receive(timeout_s):
                kind, content = message[:1], message[1:]
                if kind == service.RESULT:
                    return content
                if kind == service.DEATH:
                    raise self._death(int(content))
                name, decoder = self._streams[kind]
                with suppress(OSError, ValueError):
                    print(decoder.decode(content), end="", file=getattr(sys, name), flush=True)
                if timeout_s:
                    break
        except WireDead:
            raise self._loss() from None
        return None

    def _exception(self, content: bytes, traceback: str) -> BaseException:
        error: BaseException
        try:
            error = pickle.loads(content)
        except Exception:  # it cannot be pickled, or its class is only there
            error = FerryError(f"the function raised {traceback.strip().splitlines()[-1]}")
        place = f"job {self._session.job.id} on {self._session.job.target.name}"
        error.__cause__ = RemoteTraceback(f"in {place}\n{traceback.rstrip()}")
        return error

    def _death(self, exit_code: int) -> FerryError:
        self._has_died, job = True, self._session.job
        if self._session.has_ended.wait(0.2 if exit_code != -signal.SIGTERM else 15):
            report = self._session.job.report or {}
            if report["reason"] or report["state"] != "failed":
                return self._session.failure()
        how = f"exit status {exit_code}" if exit_code >= 0 else signal.Signals(-exit_code).name
        why = ", perhaps for lack of memory" * (exit_code == -signal.SIGKILL)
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
