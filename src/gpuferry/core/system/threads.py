"""Running functions in daemon threads, which never keep a process from ending."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterable, Sequence, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_background(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


def side_by_side(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> Sequence[_Result]:
    """Call `action` on all items at once. Return the results in order, or raise the first error."""
    items = list(items)
    results: list[Any] = [None] * len(items)

    def run(index: int) -> None:
        try:
            results[index] = action(items[index])
        except Exception as error:
            results[index] = error

    for thread in [in_background(run, index) for index in range(len(items))]:
        thread.join()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
