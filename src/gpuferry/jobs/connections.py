"""Keeps connections to several hosts, and queries them in parallel."""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.core.model.gpu import DRIVER_TIME_LIMIT_S
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs.reporter import Reporter
from gpuferry.link import bundle
from gpuferry.link.link import Link
from gpuferry.plan.config import Target

_Answer = TypeVar("_Answer")

PATIENCE_S = 30  # extended by DRIVER_TIME_LIMIT_S if a late host's agent is up
_STRAGGLING_S = 2


def connect(target: Target, reporter: Reporter) -> Backend:
    """Connect to one target, and tell the user whenever the link is in trouble."""
    backend = backends.connect(target)
    backend.link.on_trouble = reporter.say
    return backend


class ConnectionPool:
    """Connections that are made when they are first needed, and kept until the block ends."""

    def __init__(self) -> None:
        self._backends: dict[tuple[str, str], Backend] = {}

    def __getitem__(self, target: Target) -> Backend:
        if target.place not in self._backends:
            self._backends[target.place] = backends.connect(target)
        return self._backends[target.place]

    def __enter__(self) -> "ConnectionPool":
        return self

    def __exit__(self, *exception: object) -> None:
        for backend in list(self._backends.values()):
            backend.close()


def query_all(
    targets: Sequence[Target],
    ask: Callable[[Backend, Target], _Answer],
    is_enough: Callable[[_Answer], bool] = lambda _: False,
    connection_pool: ConnectionPool | None = None,
) -> dict[str, _Answer | FerryError]:
    """Ask all targets in parallel, and return each one's answer or error by its address.

    Once an answer satisfies `is_enough`, the other targets get only a moment more.
    """
    arrivals: queue.SimpleQueue[tuple[str, _Answer | Exception]] = queue.SimpleQueue()
    links: dict[str, Link] = {}

    def visit(target: Target) -> None:
        try:
            with (
                nullcontext(connection_pool[target])
                if connection_pool
                else backends.connect(target) as backend
            ):
                links[target.address] = backend.link
                arrivals.put((target.address, ask(backend, target)))
        except Exception as error:
            arrivals.put((target.address, error))

    bundle.digest()  # once, rather than in every thread at the same time
    for target in targets:
        in_background(visit, target)
    began, patience_s = time.monotonic(), float(PATIENCE_S)
    answers: dict[str, _Answer | FerryError] = {}
    may_extend = True
    while len(answers) < len(targets):
        try:
            address, answer = arrivals.get(timeout=max(began + patience_s - time.monotonic(), 0))
        except queue.Empty:
            if not (may_extend and any(links[a].is_up for a in links.keys() - answers.keys())):
                break
            patience_s, may_extend = patience_s + DRIVER_TIME_LIMIT_S, False
            continue
        if isinstance(answer, Exception) and not isinstance(answer, FerryError):
            raise answer
        answers[address] = answer
        if not isinstance(answer, FerryError) and is_enough(answer):
            patience_s = min(patience_s, time.monotonic() - began + _STRAGGLING_S)
            may_extend = False
    silence = FerryError(f"no answer within {patience_s:.0f} s")
    return {target.address: answers.get(target.address, silence) for target in targets}


def answered(
    answers: dict[str, _Answer | FerryError], warn: Callable[[str], None]
) -> dict[str, _Answer]:
    """Return the answers, and warn of the hosts that gave none. Raise if none answered."""
    failures = {host: error for host, error in answers.items() if isinstance(error, FerryError)}
    if len(failures) == len(answers):
        if len({error.message for error in failures.values()}) == 1:
            raise next(iter(failures.values()))
        lines = "".join(f"\n  {host}: {error.message}" for host, error in failures.items())
        hint = next((error.hint for error in failures.values() if error.hint), None)
        raise FerryError(f"no host of the pool will do:{lines}", hint)
    for host, error in failures.items():
        warn(f"skipping {host}: {error.message.splitlines()[0].removesuffix(' It has:')}")
    return {host: a for host, a in answers.items() if not isinstance(a, FerryError)}
