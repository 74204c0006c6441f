"""Queues remote function calls, and starts and retires the workers that make them."""

import inspect
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from types import FunctionType
from typing import Any

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.sessions.functions import worker
from gpuferry.jobs.sessions.functions.inheritance import RetiredWorkers
from gpuferry.jobs.sessions.functions.packages import PackageFinder, WorkerPackages
from gpuferry.jobs.sessions.functions.pickling import pickled
from gpuferry.jobs.sessions.functions.snapshots import SnapshotLost, Snapshots
from gpuferry.jobs.sessions.functions.worker import Call, Worker
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services.syncing import CODE

IDLE_S = 60

_WAKING_S = 0.1
_THREAD_NAME = "gpuferry-worker"


class Pool:
    """The engine behind an `Executor`. Each worker has a thread here."""

    def __init__(self, spec: Spec, most_workers: int, reporter: ConsoleReporter) -> None:
        worker.check_python(spec)
        self._spec = spec
        self._most_workers = most_workers
        self._reporter = reporter
        self._snapshots = Snapshots(spec, reporter)
        self._package_finder = PackageFinder(spec, reporter.warn)
        self._retired = RetiredWorkers(reporter)
        self._submitting = threading.Lock()  # held while the project is read, unlike `_changed`
        self._packages = WorkerPackages()
        self._changed = threading.Condition()
        self._queue: deque[Call] = deque()
        self._threads: list[threading.Thread] = []
        self._active_threads = 0  # threads that will still look at the queue
        self._running: set[Future[Any]] = set()
        self._abandoned: set[Future[Any]] = set()
        self._is_closed = False

    def submit(
        self,
        function: Callable[..., Any],
        arguments: Iterable[tuple[Sequence[Any], Mapping[str, Any]]],
    ) -> list[Future[Any]]:
        """Queue a call for each pair of arguments and keywords. All share one project snapshot."""
        plain = getattr(function, "local", function)
        if inspect.isgeneratorfunction(plain) or inspect.iscoroutinefunction(plain):
            raise TypeError("a remote function must return its result, not yield it or be async")
        values = list(map(pickled, arguments))
        code, slot = pickled(function), _slot_for(plain)
        project, folder = self._spec.project, self._current_folder()
        with self._submitting:
            snapshot = self._snapshots.take()
            modules = code.modules.union(*(each.modules for each in values))
            needs = self._package_finder.needs_of(modules, snapshot.trees[CODE])
            path = [os.path.relpath(each, project) for each in self._package_finder.search_path()]
            calls = [
                Call(code, slot, each, folder, path, needs, snapshot, Future()) for each in values
            ]
            self._enqueue(calls, needs)
        return [call.future for call in calls]

    def _current_folder(self) -> str:
        project, start, here = self._spec.project, self._spec.folder, Path.cwd()
        if here.is_relative_to(project):
            return "/".join(here.relative_to(project).parts)
        self._reporter.warn(f"{here} is outside the project, so calls run in {project / start}")
        return start

    def _enqueue(self, calls: Sequence[Call], needs: WorkerPackages) -> None:
        with self._changed:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._packages = needs
            self._queue.extend(calls)
            self._changed.notify_all()
            open_calls = len(self._queue) + sum(not future.done() for future in self._running)
            lacking = min(self._most_workers, open_calls) - self._active_threads
            for _ in range(min(len(calls), lacking)):
                self._add_thread()

    def abandon(self, future: Future[Any] | None = None) -> None:
        """Cancel the call, or interrupt it if it has begun. By default, abandon all calls."""
        with self._changed:
            futures = [future] if future else [*(c.future for c in self._queue), *self._running]
            self._abandoned.update(each for each in futures if not each.cancel())

    def close(self, *, wait: bool, cancel_futures: bool) -> None:
        with self._changed:
            self._is_closed = True
            for call in self._queue if cancel_futures else ():
                call.future.cancel()
            self._changed.notify_all()
        for thread in self._threads if wait else ():
            thread.join()

    def _add_thread(self) -> None:
        # No daemon: as with any executor, the program ends once its calls have.
        thread = threading.Thread(target=self._work, name=_THREAD_NAME, daemon=False)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._active_threads += 1
        thread.start()

    def _work(self) -> None:
        while first := self._first_call():
            has_started = False
            try:
                with worker.started(
                    self._spec, first, self._retired, self._reporter, self._has_work
                ) as ready:
                    has_started = True
                    while ready and (call := self._next_call(ready)):
                        self._make(ready, call)
                    if ready:
                        ready.retire(is_last=self._is_finished())
            except Exception as error:
                if has_started:
                    self._reporter.warn(str(error))
                elif isinstance(error, SnapshotLost):
                    self._fail(first, error)
                else:
                    self._give_up(error)
                    return

    def _first_call(self) -> Call | None:
        """Return the call to start a worker for, with the latest packages; None ends the thread."""
        with self._changed:
            if self._has_work():
                return self._queue[0]._replace(needs=self._packages)
            self._active_threads -= 1
            return None

    def _is_finished(self) -> bool:
        with self._changed:
            return (self._is_closed or _is_ending()) and not self._has_work()

    def _fail(self, first: Call, error: Exception) -> None:
        """Fail the call whose files could not be sent, unless another worker has taken it."""
        with self._changed:
            if not (self._queue and self._queue[0].future is first.future):
                return
            self._queue.popleft()
        if _begin(first):
            first.future.set_exception(error)

    def _has_work(self) -> bool:
        with self._changed:
            if _is_ending_on_ctrl_c():
                self.abandon()
            while self._queue:
                future = self._queue[0].future
                if not (future.cancelled() or future in self._abandoned):
                    return True
                self._abandoned.discard(future)
                if _begin(self._queue.popleft()):
                    future.set_exception(CancelledError())
            return False

    def _next_call(self, ready: Worker) -> Call | None:
        deadline = time.monotonic() + (self._spec.options.idle or IDLE_S)
        while ready.is_usable():
            with self._changed:
                if self._has_work():
                    needs = (self._queue[0].needs, self._packages)
                    if not any(map(ready.packages.suffice_for, needs)):
                        self._reporter.say("starting a new worker, for other packages")
                        return None
                    if _begin(call := self._queue.popleft()):
                        self._running.add(call.future)
                        return call
                elif self._is_closed or _is_ending() or time.monotonic() > deadline:
                    return None
                else:
                    self._changed.wait(_WAKING_S)
        return None

    def _make(self, ready: Worker, call: Call) -> None:
        ready.make(call, lambda: call.future in self._abandoned or _is_ending_on_ctrl_c())
        with self._changed:
            self._running.discard(call.future)
            if call.future.done():
                self._abandoned.discard(call.future)
            else:
                self._queue.appendleft(call)

    def _give_up(self, error: Exception) -> None:
        """End a thread that could not start a worker. The last to do so fails the queued calls."""
        with self._changed:
            self._active_threads -= 1
            if self._active_threads:
                self._reporter.warn(error.message if isinstance(error, FerryError) else str(error))
                return
            waiting, self._queue = self._queue, deque()
        for call in waiting:
            if _begin(call):
                call.future.set_exception(error)


def _begin(call: Call) -> bool:
    """Mark a call as running, unless cancelled. A call that a worker refused is running already."""
    return call.future.running() or call.future.set_running_or_notify_cancel()


def _slot_for(function: Any) -> str | None:
    """Return the name under which a worker may keep the function, if it may.

    As in a process pool, globals persist between calls, but closures and bound objects do not.
    """
    if type(function) is not FunctionType or function.__closure__:
        return None
    return f"{function.__module__}.{function.__qualname__}"


def _is_ending() -> bool:
    """Say whether only pools keep the program from ending, so that no more calls will come."""
    threads = (t for t in threading.enumerate() if not t.daemon and t.name != _THREAD_NAME)
    return not any(thread.is_alive() for thread in threads)


def _is_ending_on_ctrl_c() -> bool:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    return was_interrupted and not threading.main_thread().is_alive()
