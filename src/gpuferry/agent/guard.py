"""The guard: a parent that only waits for a supervisor and, should it be killed, starts another.

So the time limit and the retries hold with no client around.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Callable, List, NoReturn, Optional, Tuple

from gpuferry.agent import processes, schedulers, steward
from gpuferry.agent.errors import NoSuchJob
from gpuferry.agent.jobs import Job
from gpuferry.agent.root import Root

if TYPE_CHECKING:
    from gpuferry.agent.gpus.model import Gpu
    from gpuferry.agent.sharing.ledger import Lease

    Granted = Optional[Tuple[Lease, List[Gpu]]]

_LONGEST_DELAY_S = 60
DISPATCHER = "*"  # a charge that is no job


def guard(root: str, charge: str, granted: Granted = None) -> NoReturn:
    try:
        processes.set_name("ferry-guard")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # at shutdown, the job is to read `lost`
        if granted:
            child = _fork(lambda: _take_charge(Root(Path(root)), charge, granted))
            os.close(granted[0].lock)  # or a supervisor that cannot start would tie up the GPU
            if _returns(child):
                os._exit(0)
        keep_supervising(lambda: _take_charge(Root(Path(root)), charge, None))
    finally:
        os._exit(0)


def keep_supervising(supervise: Callable[[], None]) -> None:
    """Run it in one child after another, until one ends of its own accord."""
    delay_s = 0.5
    while not _returns(_fork(supervise)):
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, _LONGEST_DELAY_S)


def _take_charge(root: Root, charge: str, granted: Granted) -> None:
    if charge == DISPATCHER:
        from gpuferry.agent.sharing.dispatcher import dispatch

        dispatch(root)
        return
    job = Job(root, charge)
    if job.is_task:
        from gpuferry.agent.distributed.task_supervisor import TaskSupervisor

        steward.serve(job, lambda wakeup: TaskSupervisor(job, wakeup))
    elif scheduler := job.plan.scheduler:
        steward.serve(job, lambda wakeup: schedulers.named(scheduler).steward(job, wakeup))
    elif job.plan.is_node:
        from gpuferry.agent.distributed.node import Node

        steward.serve(job, lambda wakeup: Node(job, wakeup))
    else:
        from gpuferry.agent.sharing.supervisor import HostSupervisor

        steward.serve(job, lambda wakeup: HostSupervisor(job, wakeup, granted))


def _returns(child: int | None) -> bool:
    return child is not None and os.waitpid(child, 0)[1] == 0


def _fork(supervise: Callable[[], None]) -> int | None:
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

        traceback.print_exc()  # under Slurm, there is a log for it
    finally:
        os._exit(1)
