"""The Spark barrier stage that starts one ferry node on each executor.

spark-submit runs this file as a script in the driver's own Python, so it imports nothing from
ferry. The functions sent to the executors are nested, so that they are pickled by value.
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

EXECUTOR_WAIT = "spark.scheduler.maxRegisteredResourcesWaitingTime"


class TooFewSlots(Exception):
    pass


def executors(context: Any, needed: int) -> int:
    """Count the usable executors, after waiting for `needed` as long as Spark itself would."""
    inner = context._jsc.sc()
    deadline = time.monotonic() + inner.conf().getTimeAsSeconds(EXECUTOR_WAIT, "30s")
    while True:
        count = 1 if inner.isLocal() else inner.getExecutorMemoryStatus().size() - 1
        if min(count, _slots(context)) >= needed or inner.isLocal() or time.monotonic() > deadline:
            return int(min(count, _slots(context)))
        time.sleep(0.1)


def locator() -> Callable[[], tuple[str, str]]:
    """Return a function that gives an executor's name, and a local folder deleted with it."""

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
    """Run `count` nodes with the arguments `node`, which come from `driver.node_arguments`.

    `staged` is a folder's name, and its files by executor. Spark cannot be told where a task goes,
    so the stage takes every slot, and on each executor the first task runs the node with the GPUs
    of all the tasks there.
    """
    locate, (name, files_by_executor) = locator(), staged or ("", {})

    def task(_: object) -> Iterator[None]:
        from pyspark import BarrierTaskContext

        barrier, (own, folder) = BarrierTaskContext.get(), locate()
        gpus = getattr(barrier.resources().get("gpu"), "addresses", [])
        present = [json.loads(each) for each in barrier.allGather(json.dumps([own, gpus]))]
        names = [executor for executor, _ in present]
        chosen = (sorted(files_by_executor) or list(dict.fromkeys(names)))[:count]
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
            visible = ",".join(dict.fromkeys(devices))
            command = [sys.executable, *node, str(chosen.index(own)), visible]
            if staged:
                for file in set(os.listdir(f"{folder}/{name}")) - set(files_by_executor[own]):
                    os.unlink(f"{folder}/{name}/{file}")  # from an attempt that Spark discarded
                command.append(f"{folder}/{name}/*")
            # Spark kills a task without warning. The node notices because its stdin closes.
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
    """Remove a folder on every executor. Spark places tasks in turn: one per slot reaches all."""
    locate, slots = locator(), _slots(context)

    def remove(_: object) -> None:
        import shutil

        shutil.rmtree(f"{locate()[1]}/{name}", ignore_errors=True)

    if slots:
        context.parallelize(range(slots), slots).foreach(remove)


def error_summary(error: BaseException) -> str:
    """Return the one line of a Python and Java stack trace that says what happened."""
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
