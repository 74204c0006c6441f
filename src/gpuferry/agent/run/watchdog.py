"""The watchdog: a parent process that restarts a supervisor when it is killed or fails.

This keeps time limits and retries in force while no client is connected.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Callable, NamedTuple, NoReturn

from gpuferry.agent.store import error_log
from gpuferry.agent.store.root import Root
from gpuferry.core.system import processes
from gpuferry.core.system.errors import NoSuchJob

_LONGEST_DELAY_S = 60


class FirstRun(NamedTuple):
    """A first supervisor that inherits a lock, which its successors must not have."""

    supervise: Callable[[], None]
    lock: int


def run_watchdog(
    root: Root, supervise: Callable[[], None], first: FirstRun | None = None
) -> NoReturn:
    """Turn this process into a watchdog, and exit when a supervisor has finished its work."""
    try:
        processes.set_name("ferry-guard")
        # Die at once when the host shuts down, so that the job is reported as `lost`.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if first:
            child = _fork(root, first.supervise)
            os.close(first.lock)  # or a supervisor that cannot start would tie up the GPU
            if _returns(child):
                os._exit(0)
        keep_supervising(root, supervise)
    finally:
        os._exit(0)


def keep_supervising(root: Root, supervise: Callable[[], None]) -> None:
    """Run `supervise` in one child after another, until one returns from it."""
    delay_s = 0.5
    while not _returns(_fork(root, supervise)):
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, _LONGEST_DELAY_S)


def _returns(child: int | None) -> bool:
    return child is not None and os.waitpid(child, 0)[1] == 0


def _fork(root: Root, supervise: Callable[[], None]) -> int | None:
    try:
        if child := os.fork():
            return child
    except OSError:
        return None
    try:
        with suppress(NoSuchJob):
            supervise()
        os._exit(0)
    except BaseException:
        import traceback

        error_log.record(root, "a supervisor")
        traceback.print_exc()  # under Slurm, stderr goes to the batch log
    finally:
        os._exit(1)
