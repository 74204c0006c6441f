"""What ferry's processes hold on the host while a job runs."""

import re
import threading
import time
from pathlib import Path

from benchmarks.figures import Figure

_WITH_A_JOB = ("ferry-guard", "ferry-supervise", "ferry-keeper")


def measure(lab):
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
    """The sum of the peak resident sizes of the client and the agent, while a block runs."""

    def __init__(self, lab):
        self._lab = lab
        self._peaks = {}
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    @property
    def megabytes(self):
        return sum(self._peaks.values())

    def __enter__(self):
        self._sampler.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._sampler.join()

    def _sample(self):
        while not self._done.wait(0.5):
            for pid, name in self._lab.processes().items():
                if name in ("ferry", "python3", "ferry-agent", "ferry-standby"):
                    peak = _megabytes(pid, "status", "VmHWM")
                    self._peaks[pid] = max(peak, self._peaks.get(pid, 0))


def _megabytes(pid, file, key):
    try:
        match = re.search(rf"^{key}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.M)
    except OSError:
        return 0
    return int(match[1]) * 1024 / 10**6 if match else 0
