"""A job's driver: one run of spark-submit, which outlives a supervisor that is replaced."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.store.jobs import Job
from gpuferry.core import spark_stage
from gpuferry.core.model.topology import STEP_FAILURE
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.this_agent import agent_command, host_name

OF_A_SESSION = "-"  # in place of a token, where the user's own session is the driver

FIND_GPUS = r"""#!/bin/sh
all=$(nvidia-smi --query-gpu=index --format=csv,noheader | cut -d, -f1)
own=$(echo ${CUDA_VISIBLE_DEVICES-$all} | sed 's/[ ,]/", "/g')
echo "{\"name\": \"gpu\", \"addresses\": [${own:+\"$own\"}]}"
"""

_ENDING_S = 10


def find_spark_submit() -> str | None:
    home = os.environ.get("SPARK_HOME")
    folders = [home and f"{home}/bin", os.environ.get("PATH"), os.path.dirname(sys.executable)]
    return shutil.which("spark-submit", path=os.pathsep.join(filter(None, folders)))


def node_arguments(job: Job, token: str) -> list[str]:
    return agent_command("executor", str(job.root.path), job.id, token)[1:]


class Driver:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._record = job.path / "driver.json"
        self._log = job.path / "spark.log"

    def is_alive(self) -> bool:
        process = self._process()
        return bool(process and process.is_alive and not (self._job.path / STEP_FAILURE).exists())

    def has_token(self, token: str) -> bool:
        """Say whether a node belongs to the current driver, rather than to an earlier one."""
        return token in (OF_A_SESSION, (records.read(self._record) or {}).get("token"))

    def start(self) -> None:
        plan, program, token = self._job.plan, find_spark_submit(), os.urandom(8).hex()
        if not program:
            raise FerryError(f"{host_name()} has no spark-submit any more")
        failure = self._job.path / STEP_FAILURE
        failure.unlink(missing_ok=True)
        records.write(self._record, {"token": token})
        script = [spark_stage.__file__, str(failure), str(plan.topology.nodes)]
        # A virtual environment's spark-submit needs the Python beside it on PATH.
        path = os.pathsep.join([os.path.dirname(program), os.environ.get("PATH", os.defpath)])
        with open(self._log, "ab") as log:
            child = subprocess.Popen(
                [
                    program,
                    *self._gpu_discovery(),
                    *plan.engine_request.arguments,
                    *script,
                    *node_arguments(self._job, token),
                ],
                cwd=self._job.path,
                env={**os.environ, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        records.write(self._record, {"token": token, "process": Process.find(child.pid)})

    def stop(self) -> None:
        """Stop the driver with TERM, so that it releases its executors, and then with KILL."""
        if process := self._process():
            for number in (signal.SIGTERM, signal.SIGKILL):
                if process.is_alive:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                deadline = time.monotonic() + _ENDING_S
                while process.is_alive and time.monotonic() < deadline:
                    time.sleep(0.05)
        self._record.unlink(missing_ok=True)

    def failure(self) -> FerryError:
        try:
            why = (self._job.path / STEP_FAILURE).read_text()
        except FileNotFoundError:
            why = spark_stage.error_summary(Exception(_tail(self._log)))
        hint = f"its log, {host_name()}:{self._log}"
        if "too few slots" in why:
            if "more resource than" in _tail(self._log):
                why += "; no worker has all that one needs"
            waiting = f"--spark-conf {spark_stage.EXECUTOR_WAIT}=1h"
            hint = f"fewer --nodes, --cpus or --gpus; or to wait, {waiting}"
        elif "does not share" in why:
            hint = "set `root` for this target in config.toml to a folder that the executors share"
        return FerryError(f"Spark could not run the job: {why}", hint)

    def _gpu_discovery(self) -> list[str]:
        """Write the script by which an executor finds its GPUs, and return options for it."""
        if not self._job.plan.engine_request.lacks_gpu_discovery:
            return []
        script = self._job.path / "find-gpus"
        script.write_text(FIND_GPUS)
        script.chmod(0o700)
        return ["--conf", f"spark.executor.resource.gpu.discoveryScript={script}"]

    def _process(self) -> Process | None:
        row = (records.read(self._record) or {}).get("process")
        return records.from_row(Process, row) if row else None


def _tail(log: Path) -> str:
    return log.read_bytes()[-16 * 1024 :].decode(errors="replace") or "spark-submit gave no reason"
