"""The barrier stage that puts one node on each executor. It runs in the driver's own Python.

spark-submit runs this file as a script, so it imports nothing of ferry's. What Spark sends to the
executors is nested, which makes it travel by value.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any, Callable, Iterator, Mapping, Sequence

PATIENCE = "spark.scheduler.maxRegisteredResourcesWaitingTime"


class TooFewSlots(Exception):
    pass


def executors(context: Any, needed: int) -> int:
    """How many there are, after waiting for `needed` as long as Spark itself would."""
    inner = context._jsc.sc()
    deadline = time.monotonic() + inner.conf().getTimeAsSeconds(PATIENCE, "30s")
    while True:
        count = 1 if inner.isLocal() else inner.getExecutorMemoryStatus().size() - 1
        if min(count, _slots(context)) >= needed or inner.isLocal() or time.monotonic() > deadline:
            return int(min(count, _slots(context)))
        time.sleep(0.1)


def locator() -> Callable[[], tuple[str, str]]:
    """A function that gives an executor's name, and a local folder that goes when it does."""

    def locate() -> tuple[str, str]:
        folder = os.environ["SPARK_LOCAL_DIRS"].split(",")[0]
        return f"{socket.gethostname()}:{folder}", folder

    return locate


def run(
    context: Any,
    node: Sequence[str],
    count: int,
    staged: tuple[str, Mapping[str, Sequence[str]]] | None = None,
) -> None:
    """`node` is `driver.node_arguments`. `staged` is a folder's name, and its files by executor.

    Spark cannot be told where a task goes. So the stage takes every slot, and on each executor the
    first task runs the node with the GPUs of all.
    """
    locate, (name, holdings) = locator(), staged or ("", {})

    def task(_: object) -> Iterator[None]:
        from pyspark import BarrierTaskContext

        barrier, (own, folder) = BarrierTaskContext.get(), locate()
        gpus = getattr(barrier.resources().get("gpu"), "addresses", [])
        present = [json.loads(each) for each in barrier.allGather(json.dumps([own, gpus]))]
        names = [executor for executor, _ in present]
        chosen = (sorted(holdings) or list(dict.fromkeys(names)))[:count]
        if len(set(chosen) & set(names)) < count:
            raise RuntimeError("ferry: an executor that the job needs has no slot, or is gone")
        if own in chosen and names.index(own) == barrier.partitionId():
            root, job = node[-3:-1]
            try:
                os.stat(f"{root}/jobs/{job}")
            except PermissionError:
                raise RuntimeError(
                    f"ferry: its executors run as uid {os.getuid()}, not as you"
                ) from None
            except OSError:
                raise RuntimeError(f"ferry: {socket.gethostname()} does not share {root}") from None
            variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
            devices = [gpu for executor, some in present if executor == own for gpu in some]
            if staged:
                for file in set(os.listdir(f"{folder}/{name}")) - set(holdings[own]):
                    os.unlink(f"{folder}/{name}/{file}")  # of a try that Spark did not count
            command = [
                sys.executable,
                *node,
                str(chosen.index(own)),
                ",".join(dict.fromkeys(devices)),
            ]
            command += [f"{folder}/{name}/*"] * bool(staged)
            # Spark kills a task without warning. The node hears of it by the end of its input.
            child = subprocess.Popen(
                command, env=variables, stdin=subprocess.PIPE, stdout=2, start_new_session=True
            )
            if child.wait():
                raise RuntimeError(f"ferry: its node ended with status {child.returncode}")
        barrier.barrier()
        return iter(())

    slots = _slots(context)
    context.parallelize(range(slots), slots).barrier().mapPartitions(task).collect()


def remove_everywhere(context: Any, name: str) -> None:
    """Spark deals tasks to its free executors in turn, so one for each slot reaches all."""
    locate, slots = locator(), _slots(context)

    def remove(_: object) -> None:
        import shutil

        shutil.rmtree(f"{locate()[1]}/{name}", ignore_errors=True)

    if slots:
        context.parallelize(range(slots), slots).foreach(remove)


def error_summary(error: BaseException) -> str:
    """The one line of a Python and a Java stack trace that says what happened."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    own = [line for line in lines if line.startswith("RuntimeError: ferry: ")]
    causes = [line for line in lines if "Exception: " in line or "Error: " in line]
    return own[0].partition("ferry: ")[2] if own else (causes or lines)[0].lstrip(": ")[:400]


def _slots(context: Any) -> int:
    inner = context._jsc.sc()
    profile = inner.resourceProfileManager().defaultResourceProfile()
    return int(inner.maxNumConcurrentTasks(profile))


def _drive(failure_path: str, count: int, node: Sequence[str]) -> None:
    def end_with_job() -> None:
        while os.path.exists(os.path.join(os.path.dirname(failure_path), "driver.json")):
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_job, daemon=True).start()
    try:
        from pyspark import SparkContext

        context = SparkContext()
        if (found := executors(context, count)) < count:
            raise TooFewSlots(f"too few slots: it gave {found} of the {count} executors needed")
        run(context, node, count)
        context.stop()
    except Exception as error:
        with open(failure_path, "w", encoding="utf-8") as failure:
            failure.write(error_summary(error))
        raise


if __name__ == "__main__":
    _drive(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
