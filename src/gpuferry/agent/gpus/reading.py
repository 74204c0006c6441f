"""Reads GPUs from a child process with a time limit, since the driver can hang or crash it."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO, Callable, NoReturn

from gpuferry.agent.gpus.procfs import has_nvidia_device, supplement
from gpuferry.core.model.gpu import DRIVER_TIME_LIMIT_S, Gpu, Report, number_for_cuda, restrict
from gpuferry.core.system import files
from gpuferry.core.system.records import Json, to_json

_NVML = "libnvidia-ml.so.1"
_WSL_PROGRAMS = "/usr/lib/wsl/lib"


def read_gpus() -> Report:
    reading = Reading()
    while (report := reading.poll(wait_s=1)) is None:
        pass
    return report


class Reading:
    """A query of the driver in progress. It tries NVML, and nvidia-smi if that has no answer."""

    def __init__(self) -> None:
        self._sources = list(_sources())
        self._deadline = time.monotonic() + DRIVER_TIME_LIMIT_S
        self._start_next()

    def poll(self, wait_s: float = 0) -> Report | None:
        """Return the report, or None if it is not ready within `wait_s`."""
        while self._child:
            pid, answer = self._child
            if not select.select([answer], [], [], wait_s)[0]:
                if time.monotonic() < self._deadline:
                    return None
                self.abandon()
                return Report(fault=f"the driver did not answer within {DRIVER_TIME_LIMIT_S} s")
            with answer:
                output = answer.read()
            with suppress(ChildProcessError):  # a supervisor may have reaped the child already
                os.waitpid(pid, 0)
            if output.endswith(b"}"):
                return _complete(json.loads(output))
            self._start_next()
        if _sources():
            return Report(fault="neither NVML nor nvidia-smi gave an answer")
        return Report(fault="no NVIDIA driver is installed") if has_nvidia_device() else Report()

    def abandon(self) -> None:
        """Kill the child without waiting for it: if it is stuck in the driver, it may never die."""
        if self._child and not self._child[1].closed:
            for kill in (os.killpg, os.kill):  # the child may not lead its own group yet
                with suppress(ProcessLookupError):
                    kill(self._child[0], signal.SIGKILL)
            self._child[1].close()

    def _start_next(self) -> None:
        """Fork a reader. Starting Python and importing NVML would take longer than the read."""
        self._child: tuple[int, BinaryIO] | None = None
        if self._sources:
            read = _reader(self._sources.pop(0))
            answer, output = os.pipe()
            if (pid := os.fork()) == 0:
                _answer(read, output)
            os.close(output)
            self._child = pid, os.fdopen(answer, "rb")


def preload() -> None:
    """Import the reader now, in a process that will fork later."""
    for source in _sources()[:1]:
        _reader(source)


def _reader(source: str) -> Callable[[], Report | None]:
    if source == _NVML:
        with suppress(ImportError):
            from gpuferry.agent.gpus import nvml

            return nvml.read
        return lambda: None
    from gpuferry.agent.gpus import smi

    return lambda: smi.read(source)


def _answer(read: Callable[[], Report | None], output: int) -> NoReturn:
    """Read the GPUs in the forked child, and write the report to `output`.

    The child first closes the connection and any lease's lock, so as not to hold them if it hangs.
    """
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        os.dup2(output, 3)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in (0, 1, 2):
            os.dup2(nowhere, standard)
        os.closerange(4, 1024)
        if report := read():
            files.write_all(3, json.dumps(to_json(report)).encode())
    finally:
        os._exit(0)


def _complete(record: Json) -> Report:
    gpus = [supplement(Gpu.from_json(gpu)) for gpu in record["gpus"]]
    if not gpus and not record["fault"] and has_nvidia_device():
        return Report(fault="the driver finds no device")
    visible = restrict(number_for_cuda(gpus), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Report(visible, record["driver"], record["fault"])


@lru_cache(maxsize=None)
def _sources() -> tuple[str, ...]:
    """Return those of NVML and nvidia-smi that this host has."""
    import ctypes

    sources = []
    with suppress(OSError):
        ctypes.CDLL(_NVML)  # loading is harmless; only calls reach the driver
        sources.append(_NVML)
    programs = (f"{folder}/nvidia-smi" for folder in [*os.get_exec_path(), _WSL_PROGRAMS])
    if smi := next((path for path in programs if os.access(path, os.X_OK)), None):
        sources.append(smi)
    return tuple(sources)
