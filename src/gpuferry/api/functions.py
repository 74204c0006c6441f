"""`gpuferry.remote` and `gpuferry.Executor`, which run Python functions on a target."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from gpuferry.api import keywords
from gpuferry.jobs.sessions import serving
from gpuferry.jobs.sessions.functions.pool import Pool
from gpuferry.plan.options import Commands
from gpuferry.runtime.library import _ferry_in_place as in_place

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_shared: dict[str, Executor] = {}
_sharing = threading.Lock()


class Executor(concurrent.futures.Executor):
    """Makes calls on up to `max_workers` workers, each a job with these `options`."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return in_place.Executor() if "FERRY_JOB" in os.environ else super().__new__(cls)

    def __init__(self, max_workers: int = 1, **options: Unpack[keywords.ForFunctions]) -> None:
        if max_workers < 1:
            raise ValueError("max_workers must be greater than 0")
        typed = keywords.as_options(options, Commands.SESSION)
        spec = serving.spec_for("functions", typed)
        self._pool = Pool(spec, max_workers, keywords.reporter_for(spec.options))

    def submit(
        self,
        fn: Callable[_Parameters, _Result],
        /,
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> Future[_Result]:
        return self._pool.submit(fn, [(args, kwargs)])[0]

    def map(
        self,
        fn: Callable[..., _Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        **_: Any,
    ) -> Iterator[_Result]:
        """Map as any executor does, except that Ctrl-C also interrupts the running calls."""
        rows = zip(*iterables, strict=False)
        futures = deque(self._pool.submit(fn, ((arguments, {}) for arguments in rows)))
        began = time.monotonic()

        def results() -> Iterator[_Result]:
            try:
                while futures:
                    futures[0].exception(timeout and began + timeout - time.monotonic())
                    yield futures.popleft().result()
            except KeyboardInterrupt:
                for future in reversed(futures):
                    self._pool.abandon(future)
                raise
            finally:
                for future in futures:
                    future.cancel()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.close(wait=wait, cancel_futures=cancel_futures)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._pool.abandon()
        self.shutdown()


class RemoteFunction(Generic[_Parameters, _Result]):
    """A function whose calls are made on a target. `local` is the function itself."""

    def __init__(
        self, function: Callable[_Parameters, _Result], executor: Callable[[], Executor]
    ) -> None:
        functools.update_wrapper(self, function)
        self.local = function
        self._executor = executor

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        future = self.submit(*args, **kwargs)
        try:
            return future.result()
        except KeyboardInterrupt:
            self._executor()._pool.abandon(future)
            raise

    def __set_name__(self, owner: type, name: str) -> None:
        raise TypeError(f"{name} is a method; pass it to an Executor, or make it a function")

    def submit(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Future[_Result]:
        """Start a call, and return at once."""
        return self._executor().submit(self, *args, **kwargs)

    def map(self, *iterables: Iterable[Any], timeout: float | None = None) -> Iterator[_Result]:
        """Start a call for each item. The results come in the same order."""
        return self._executor().map(self, *iterables, timeout=timeout)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name if a worker can import the function, so that it has its own globals."""
        name, module = getattr(self.local, "__qualname__", ""), sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, name, None) is self:
            return name
        return _Decorator(), (self.local,)


class _Decorator:
    """Unpickles as the `remote` of whichever gpuferry the worker has."""

    def __call__(self) -> None: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules["gpuferry"], "remote")


@overload
def remote(function: Callable[_Parameters, _Result], /) -> RemoteFunction[_Parameters, _Result]: ...
@overload
def remote(
    *, max_workers: int = 1, **options: Unpack[keywords.ForFunctions]
) -> Callable[[Callable[_Parameters, _Result]], RemoteFunction[_Parameters, _Result]]: ...
def remote(function: Any = None, /, *, max_workers: int = 1, **options: Any) -> Any:
    """Have a function's calls made on a target. Functions with the same options share workers."""
    if "FERRY_JOB" in os.environ:
        return in_place.remote(function)
    if function is not None and not callable(function):
        raise TypeError(f"remote() takes keywords only, as in on={function!r}")
    typed = keywords.as_options(options, Commands.SESSION)
    key = repr([max_workers, sorted(typed.items())])

    def executor() -> Executor:
        with _sharing:
            if key not in _shared:
                _shared[key] = Executor(max_workers, **options)
            return _shared[key]

    decorate = functools.partial(RemoteFunction, executor=executor)
    return decorate(function) if function else decorate


os.register_at_fork(after_in_child=_shared.clear)  # a fork lacks the executors' threads
