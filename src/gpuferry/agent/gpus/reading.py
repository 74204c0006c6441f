"""Reading GPUs from a child process with a time limit, since the driver can hang or crash it."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gpuferry.agent.commands import agent_command
from gpuferry.agent.gpus.model import Gpu, Report, restrict
from gpuferry.agent.records import Json, to_json

TIME_LIMIT_S = 20  # without persistence mode, eight GPUs take several seconds to wake

_NVML = "libnvidia-ml.so.1"
_WSL_PROGRAMS = "/usr/lib/wsl/lib"
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def read_gpus() -> Report:
    reading = Reading()
    while (report := reading.poll(wait_s=1)) is None:
        pass
    return report


class Reading:
    """One reading in progress: through NVML, and where that gives no answer, nvidia-smi."""

    def __init__(self, *, on_cue: bool = False) -> None:
        """`on_cue`, the child gets ready, and asks the driver only at the first `poll`."""
        self._sources = list(_sources())
        self._on_cue = on_cue
        self._deadline = time.monotonic() + TIME_LIMIT_S
        self._start_next()

    def poll(self, wait_s: float = 0) -> Report | None:
        """The report, or None if it is not ready within `wait_s`."""
        if self._on_cue and self._child and self._child.stdin:
            self._on_cue, self._deadline = False, time.monotonic() + TIME_LIMIT_S
            self._child.stdin.close()
            self._child.stdin = None
        while self._child and self._child.stdout:
            if not select.select([self._child.stdout], [], [], wait_s)[0]:
                if time.monotonic() < self._deadline:
                    return None
                self.abandon()
                return Report(fault=f"the driver did not answer within {TIME_LIMIT_S} s")
            output = self._child.communicate()[0]
            if output.endswith(b"}\n"):
                return _complete(json.loads(output.splitlines()[-1]))
            self._start_next()
        if _sources():
            return Report(fault="neither NVML nor nvidia-smi gave an answer")
        return Report(fault="no NVIDIA driver is installed") if _has_card() else Report()

    def abandon(self) -> None:
        """Kill the child, but do not wait: stuck in the driver, it may never die."""
        if self._child and self._child.stdout and not self._child.stdout.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.stdout.close()

    def _start_next(self) -> None:
        self._child = None
        if self._sources:
            import subprocess  # not needed at all on a host without GPUs

            self._child = subprocess.Popen(
                agent_command("read-gpus", self._sources.pop(0)),
                stdin=subprocess.PIPE if self._on_cue else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def print_report(source: str) -> None:
    """The child's side of a `Reading`. Its cue is the end of its input."""
    if source == _NVML:
        from gpuferry.agent.gpus import nvml

        sys.stdin.read()
        report = nvml.read()
    else:
        from gpuferry.agent.gpus import smi

        sys.stdin.read()
        report = smi.read(source)
    if report:
        print(json.dumps(to_json(report)), flush=True)


def _complete(record: Json) -> Report:
    gpus = [Gpu.from_json(gpu) for gpu in record["gpus"]]
    if not gpus and not record["fault"] and _has_card():
        return Report(fault="the driver finds no device")
    visible = restrict(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Report(visible, record["driver"], record["fault"])


@lru_cache(maxsize=None)
def _sources() -> tuple[str, ...]:
    import ctypes

    sources = []
    with suppress(OSError):
        ctypes.CDLL(_NVML)  # loading is harmless; only calls reach the driver
        sources.append(_NVML)
    return (*sources, *filter(None, [_smi_program()]))


def _smi_program() -> str | None:
    candidates = (f"{folder}/nvidia-smi" for folder in [*os.get_exec_path(), _WSL_PROGRAMS])
    return next((path for path in candidates if os.access(path, os.X_OK)), None)


def _has_card() -> bool:
    """Whether the PCI bus has an NVIDIA GPU, which it shows with or without a driver."""
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
