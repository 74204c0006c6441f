"""The Python API inside a job, where remote calls run locally because the GPU is here."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, Iterable, Iterator


class RemoteFunction:
    def __class_getitem__(cls, _: object) -> type:
        return cls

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


def remote(function: Any = None, **_: object) -> Any:
    return RemoteFunction(function) if function else RemoteFunction


class Executor(ThreadPoolExecutor):
    def __init__(self, max_workers: int = 1, **_: object) -> None:
        super().__init__(1)


def run(*_: object, **__: object) -> None:
    raise RuntimeError("to start or find jobs from a job, add gpuferry to its requirements")


Job = run


def borrow(*_: object, **__: object) -> "Loan":
    return Loan()


class Loan:
    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def close(self) -> None:
        pass
