"""Runs functions in threads. Only a `BeforeExit` keeps its process from ending."""

from __future__ import annotations

import threading
from typing import Callable, Generic, Iterable, Sequence, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_background(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


class BeforeExit(threading.Thread):
    """A thread that has to finish. Call `join_all` before `os._exit`, which would not wait."""

    def __init__(self, action: Callable[..., object], *arguments: object) -> None:
        super().__init__(target=action, args=arguments, daemon=False)

    @classmethod
    def join_all(cls) -> None:
        for thread in threading.enumerate():
            if isinstance(thread, cls):
                thread.join()


class Background(Generic[_Result]):
    """Runs a function in a thread. Unlike an executor, it also works while Python is exiting."""

    def __init__(self, action: Callable[..., _Result], *arguments: object) -> None:
        self._error: Exception | None = None
        self._ended = threading.Event()  # an interrupted `join` would mark the thread as ended
        in_background(self._run, action, arguments)

    def wait(self) -> None:
        self._ended.wait()

    def result(self) -> _Result:
        """Wait for the function, and return its result or raise its error."""
        self.wait()
        if self._error:
            raise self._error
        return self._result

    def _run(self, action: Callable[..., _Result], arguments: Sequence[object]) -> None:
        try:
            self._result = action(*arguments)
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()


def map_in_threads(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> Sequence[_Result]:
    """Call `action` on all items at once. Return the results in order, or raise the first error."""
    calls = [Background(action, item) for item in items]
    for call in calls:
        call.wait()
    return [call.result() for call in calls]
