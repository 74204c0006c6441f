"""`gpuferry.borrow`, which gives a local TensorFlow program a remote GPU.

A script under `ferry borrow` can call it too, so this module defers most of its imports.
"""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpuferry.borrowing import inside, script
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpuferry.api.keywords import Resources

_open_loans: list[tuple[Any, subprocess.Popen[str]]] = []  # what was asked for, and its broker


class Loan:
    """A borrowed GPU.

    The GPU is given back on `close()`, when the program ends, or after a `with` block around the
    `borrow` call that first got it.
    """

    _entry: object = None
    _has_taken_it = False

    def __enter__(self) -> Loan:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_taken_it:
            self.close()

    def close(self) -> None:
        """Give the GPU back. The tensors and variables on it are lost."""
        if self._entry in _open_loans:
            _give_back()


def borrow(
    on: str | Sequence[str] | None = None,
    *,
    unless_local: bool = False,
    **options: Unpack[Resources],
) -> Loan:
    """Make one of the target's GPUs this program's /GPU:0 and default TensorFlow device.

    With `unless_local`, borrow only if this machine has no GPU. Under `ferry run` or `ferry
    borrow`, which already provide a GPU, do nothing.
    """
    if "FERRY_JOB" in os.environ or (inside.is_active() and not _open_loans):
        return Loan()
    from gpuferry.api import keywords
    from gpuferry.plan.options import Commands

    request = keywords.as_options({**options, "on": on}, Commands.BORROW)
    loan, place = Loan(), {key: request[key] for key in request.keys() - {"quiet", "verbose"}}
    if _open_loans and inside.is_connected():  # as when a notebook's cell is run again
        if place != _open_loans[0][0]:
            raise FerryError("this program has borrowed a GPU already", "close() that loan first")
        loan._entry = _open_loans[0]
        return loan
    _give_back()
    if unless_local and script.has_own_gpu(sys.executable):
        return Loan()
    if inside.would_spoil_variables():
        raise FerryError(
            "this program has TensorFlow variables already, and borrowing would make them unusable",
            "borrow before making any model; in a notebook, restart the kernel first",
        )
    broker, access = _start_broker(request)
    _open_loans.append((place, broker))
    loan._entry, loan._has_taken_it = _open_loans[0], True
    atexit.register(loan.close)
    try:
        inside.begin(access)
    except BaseException:
        loan.close()
        raise
    return loan


def _give_back() -> None:
    while _open_loans:
        broker = _open_loans.pop()[1]
        try:
            inside.end()
        finally:
            _stop_broker(broker)


def _start_broker(request: Any) -> tuple[subprocess.Popen[str], Any]:
    """Start the broker, and return it with its answer.

    The broker is a separate process, since TensorFlow may hold the GIL while it waits for the host.
    """
    code = "import json, runpy, sys; sys.path[:] = json.loads(sys.argv[1]); " + (
        "runpy.run_module('gpuferry.borrowing.broker', run_name='__main__')"
    )
    pipe, search_path = subprocess.PIPE, json.dumps(list(map(str, sys.path)))
    broker = subprocess.Popen(
        [sys.executable, "-c", code, search_path], stdin=pipe, stdout=pipe, stderr=pipe, text=True
    )
    assert broker.stdin and broker.stdout and broker.stderr

    def repeat(lines: Any) -> None:
        for line in lines:
            print(line, end="", file=sys.stderr, flush=True)

    in_background(repeat, broker.stderr)
    try:
        print(json.dumps(request), file=broker.stdin, flush=True)
        answer = json.loads(broker.stdout.readline() or '{"error": ["could not borrow a GPU"]}')
        if "error" in answer:
            raise FerryError(*answer["error"])
    except BaseException:
        _stop_broker(broker)
        raise
    return broker, answer


def _stop_broker(broker: subprocess.Popen[str]) -> None:
    assert broker.stdin
    with suppress(OSError), broker.stdin:
        print(file=broker.stdin)  # closing is not enough, since a fork may hold the pipe open
    broker.wait()


os.register_at_fork(after_in_child=_open_loans.clear)  # so that a fork's exit does not end the loan
