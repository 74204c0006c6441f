"""What ferry's processes hold on the host while a job runs."""

import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from tests.bed.lab import Lab

_CLIENT = "ferry"
_AGENT = ("python3", "ferry-agent", "ferry-standby")
_WITH_A_JOB = ("ferry-guard", "ferry-supervise", "ferry-keeper")


def measure(lab: Lab) -> Iterator[Figure]:
    lab.host("gpu6", gpus=lab.gpus(2))
    for number in range(1000):
        lab.write(f"package/module{number}.py", f"number = {number}")
    lab.write("train.py", "import time\nfor n in range(10**6): print(n)\ntime.sleep(600)")
    lab.until(lab.detach("--on", "gpu6", "train.py"), "running")
    time.sleep(10)
    ours = {pid: name for pid, name in lab.processes().items() if name in _WITH_A_JOB}
    [supervisor] = [pid for pid, name in ours.items() if name == "ferry-supervise"]
    yield Figure("supervisor", _megabytes(supervisor, "status", "VmHWM"), "MB", "peak", at_most=30)
    together = sum(_megabytes(pid, "smaps_rollup", "Pss") for pid in ours)
    detail = f"{len(ours)} processes, shared pages counted once"
    yield Figure("supervisor, guard and keeper", together, "MB", detail, at_most=30)


class PeakMemory:
    """The peak resident sizes of ferry's processes, while a block runs."""

    def __init__(self, lab: Lab, interval_s: float = 0.5) -> None:
        self._lab = lab
        self._interval_s = interval_s
        self._peaks: dict[int, float] = {}
        self._names: dict[int, str] = {}
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    @property
    def megabytes(self) -> float:
        """Of the client and the agent together."""
        return sum(self._peaks_of(_CLIENT, *_AGENT))

    @property
    def client_megabytes(self) -> float:
        return max(self._peaks_of(_CLIENT), default=0)

    @property
    def host_megabytes(self) -> float:
        """Of the largest process there."""
        return max(self._peaks_of(*_AGENT, *_WITH_A_JOB), default=0)

    def __enter__(self) -> "PeakMemory":
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._sampler.join()

    def _peaks_of(self, *names: str) -> list[float]:
        return [peak for pid, peak in self._peaks.items() if self._names[pid] in names]

    def _sample(self) -> None:
        while not self._done.wait(self._interval_s):
            for pid, name in self._lab.processes().items():
                if name in (_CLIENT, *_AGENT, *_WITH_A_JOB):
                    peak = _megabytes(pid, "status", "VmHWM")
                    self._names[pid], self._peaks[pid] = name, max(peak, self._peaks.get(pid, 0))


def _megabytes(pid: int, file: str, key: str) -> float:
    try:
        match = re.search(rf"^{key}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.M)
    except OSError:
        return 0
    return int(match[1]) * 1024 / 10**6 if match else 0
