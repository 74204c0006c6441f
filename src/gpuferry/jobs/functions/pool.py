"""Calls in a queue, and the workers that come and go for them. Each worker has a thread here."""

import inspect
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from types import FunctionType
from typing import Any

from gpuferry.agent.errors import FerryError
from gpuferry.jobs.functions import worker
from gpuferry.jobs.functions.pickling import pickled
from gpuferry.jobs.functions.surroundings import Surroundings, Surveyor
from gpuferry.jobs.functions.worker import Call, Worker
from gpuferry.jobs.voice import Voice
from gpuferry.plan.spec import Spec

IDLE_S = 60

_WAKING_S = 0.1


class Pool:
    def __init__(self, spec: Spec, most_workers: int, voice: Voice) -> None:
        worker.check_python(spec)
        self._spec = spec
        self._most_workers = most_workers
        self._voice = voice
        on_cpu = bool(spec.options.gpus and not spec.options.gpus[1])
        self._surveyor = Surveyor(spec.project, voice.warn, on_cpu=on_cpu)
        self._surroundings = Surroundings()
        self._changed = threading.Condition()
        self._queue: deque[Call] = deque()
        self._threads: list[threading.Thread] = []
        self._seats = 0  # threads that will still look at the queue
        self._running: set[Future[Any]] = set()
        self._abandoned: set[Future[Any]] = set()
        self._is_closed = False

    def submit(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Future[Any]:
        plain = getattr(function, "local", function)
        if inspect.isgeneratorfunction(plain) or inspect.iscoroutinefunction(plain):
            raise TypeError("a remote function must return its result, not yield it or be async")
        code, values = pickled(function), pickled((arguments, keywords))
        start = self._spec.project / self._spec.folder
        with self._changed:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._surroundings = self._surveyor.survey(code.modules | values.modules)
            path = [os.path.relpath(folder, start) for folder in self._surveyor.search_path()]
            self._queue.append(
                call := Call(code, _slot_for(function), values, path, self._surroundings, Future())
            )
            self._changed.notify_all()
            calls = len(self._queue) + sum(not future.done() for future in self._running)
            if self._seats < min(self._most_workers, calls):
                self._add_thread()
        return call.future

    def abandon(self, future: Future[Any] | None = None) -> None:
        """Cancel it, or interrupt it if it has begun. By default, all."""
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
        thread = threading.Thread(target=self._work, daemon=False)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._seats += 1
        thread.start()

    def _work(self) -> None:
        while surroundings := self._stay_for():
            has_started = False
            try:
                with worker.started(self._spec, surroundings, self._voice, self._has_work) as ready:
                    has_started = True
                    while ready and (call := self._next_call(ready)):
                        self._make(ready, call)
            except Exception as error:
                if has_started:
                    self._voice.warn(str(error))
                else:
                    self._give_up(error)
                    return

    def _stay_for(self) -> Surroundings | None:
        """What the next worker needs, if there is to be one."""
        with self._changed:
            if self._has_work():
                return self._surroundings
            self._seats -= 1
            return None

    def _has_work(self) -> bool:
        with self._changed:
            if _is_ending_on_ctrl_c():
                self.abandon()
            while self._queue and self._queue[0].future.cancelled():
                self._queue.popleft().future.set_running_or_notify_cancel()
            return bool(self._queue)

    def _next_call(self, ready: Worker) -> Call | None:
        deadline = time.monotonic() + (self._spec.options.idle or IDLE_S)
        while ready.is_alive():
            with self._changed:
                if self._has_work():
                    needs = (self._queue[0].needs, self._surroundings)
                    is_fit = any(map(ready.surroundings.suffice_for, needs))
                    if not is_fit or ready.has_read_an_edited_file():
                        self._voice.say("starting a new worker, for other packages or edited files")
                        return None
                    if (call := self._queue.popleft()).future.set_running_or_notify_cancel():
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
            self._abandoned.discard(call.future)

    def _give_up(self, error: Exception) -> None:
        """A worker could not be had. The last one to find that fails the calls that wait."""
        with self._changed:
            self._seats -= 1
            if self._seats:
                self._voice.warn(error.message if isinstance(error, FerryError) else str(error))
                return
            waiting, self._queue = self._queue, deque()
        for call in waiting:
            if call.future.set_running_or_notify_cancel():
                call.future.set_exception(error)


def _slot_for(function: Any) -> str | None:
    """As in a process pool, globals last from call to call, and what is bound to a function not."""
    plain = getattr(function, "local", function)
    if type(plain) is not FunctionType or plain.__closure__:
        return None
    return f"{plain.__module__}.{plain.__qualname__}"


def _is_ending() -> bool:
    return not threading.main_thread().is_alive()


def _is_ending_on_ctrl_c() -> bool:
    return _is_ending() and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
