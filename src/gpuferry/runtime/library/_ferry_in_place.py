"""What `remote` and `borrow` give inside a job."""

import functools
from concurrent.futures import Future
from typing import Any, Callable, Iterable, Iterator


class InPlace:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.local = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.local(*arguments, **keywords)

    def submit(self, *arguments: Any, **keywords: Any) -> "Future[Any]":
        future: "Future[Any]" = Future()
        try:
            future.set_result(self(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future

    def map(self, *iterables: Iterable[Any], **_: object) -> Iterator[Any]:
        return iter(list(map(self, *iterables)))


class NoLoan:
    def __enter__(self) -> "NoLoan":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def close(self) -> None:
        pass
