"""Time and peak memory at ten times the usual size, against the usual size."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.memory import PeakMemory
from gpuferry.core.system import files
from tests.bed.lab import Lab
from tests.bed.waiting import eventually

ROUNDS = 3
MOST_TIME = 12  # ten times the work, and a fifth for noise
MOST_MEMORY = 1.5

_SHARD_BYTES = 10**7
_PACKAGES = 40  # about as many as TensorFlow brings, and each job's report lists them
_LINE = "step 1234: loss 0.123456, accuracy 0.98765, 21 ms"
_WITH_PAST_JOBS = (
    "ls",
    "ls --json",
    "ls --on gpu6",
    "show latest",
    "clean --dry-run",
    "run -- true",
)


class Cost(NamedTuple):
    seconds: float
    client_mb: float
    host_mb: float  # of its largest process, which may be the idle standby


def measure(lab: Lab) -> Iterator[Figure]:
    root = lab.host("gpu6").root
    lab.configure('default = "gpu6"')
    lab.ferry("run", "--", "true")
    yield from _log(lab, root)
    yield from _data(lab)
    yield from _many_files(lab, root)
    yield from _past_jobs(lab, root)


def _many_files(lab: Lab, root: Path) -> Iterator[Figure]:
    def wait_for_spare() -> None:
        """Or the small project would have its working copy made ahead, and the large one not."""
        eventually(lambda: any(root.glob("spares/[!.]*")), timeout_s=300)

    first, again = [], []
    for count in (10**4, 10**5):
        for number in range(count):
            lab.write(f"code/{number // 100}/{number}.py", f"number = {number} / {count}")
        time.sleep(2)  # ferry does not trust a hash of a file younger than this
        first.append(_cost(lab, ["run", "--", "true"], rounds=1))
        again.append(_cost(lab, ["run", "--", "true"], before_each=wait_for_spare))
        wait_for_spare()
        lab.ferry("clean", "--force")
    files.remove(lab.project / "code")
    yield from _figures("100,000 files: first run", *first)
    yield from _figures("100,000 files: next run", *again)
    for side, peak in (("client", first[1].client_mb), ("host", first[1].host_mb)):
        yield Figure(f"100,000 files: memory of the {side}", peak, "MB", at_most=80)


def _log(lab: Lab, root: Path) -> Iterator[Figure]:
    running, reading = [], []
    for size in (10**8, 10**9):
        running.append(_cost(lab, ["run", "--", "sh", "-c", f"yes {_LINE} | head -c {size}"]))
        assert max(log.stat().st_size for log in root.glob("jobs/**/stdout")) == size
        reading.append(_cost(lab, ["logs", "latest"]))
        lab.ferry("clean", "--force")
    yield from _figures("1 GB log: run", *running)
    yield from _figures("1 GB log: logs", *reading)


def _data(lab: Lab) -> Iterator[Figure]:
    lab.write(".ferryignore", "data/")
    noise, costs = os.urandom(_SHARD_BYTES - 8), []
    for size in (10**9, 10**10):
        shards = size // _SHARD_BYTES
        for number in range(shards):
            lab.write(f"data/{number}.bin", os.urandom(8) + noise)
        check = f"test $(ls data/ | wc -l) = {shards}"
        costs.append(_cost(lab, ["run", "--data", "data", "--", "sh", "-c", check], rounds=1))
        lab.ferry("clean", "--force")
        files.remove(lab.project / "data")
    yield from _figures("10 GB of --data", *costs)


def _past_jobs(lab: Lab, root: Path) -> Iterator[Figure]:
    names = [f"package-number-{number}" for number in range(_PACKAGES)]
    for name in names:
        lab.index.add(name, "1.0")
    lab.write("train.py", "import time; time.sleep(10); open('model', 'w')")
    lab.ferry("run", *(f"--with={name}" for name in names), "train.py")
    model = lab.json("show", "latest")["id"]
    costs: dict[str, list[Cost]] = {command: [] for command in _WITH_PAST_JOBS}
    for numbers in (range(1000), range(1000, 10_000)):
        _copy_job(model, numbers, root / "jobs" / model, *lab.home.glob(f"**/jobs/{model}.json"))
        assert len(lab.json("ls", "--on", "gpu6")) > numbers.stop
        for command in _WITH_PAST_JOBS:
            costs[command].append(_cost(lab, command.split()))
    for command in _WITH_PAST_JOBS:
        yield from _figures(f"10,000 jobs: {command}", *costs[command])


def _copy_job(model: str, numbers: range, folder: Path, record: Path) -> None:
    """A real job's files on the host and in the index, under other ids."""
    paths = [record, *filter(Path.is_file, folder.rglob("*"))]
    contents = {str(path): path.read_bytes() for path in paths}
    for job in (f"copy{number:04}" for number in numbers):
        for path, content in contents.items():
            copy = Path(path.replace(model, job))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content.replace(model.encode(), job.encode()))


def _cost(
    lab: Lab,
    arguments: Sequence[str],
    rounds: int = ROUNDS,
    before_each: Callable[[], None] = lambda: None,
) -> Cost:
    """The median time, and the highest peaks."""
    times = []
    os.sync()  # so that it does not pay for the writes before it
    with PeakMemory(lab, interval_s=0.05) as peaks:
        for _ in range(rounds):
            before_each()
            began = time.perf_counter()
            done = subprocess.run(
                [*lab.command, *arguments],
                cwd=lab.project,
                env=lab.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            times.append(time.perf_counter() - began)
            assert done.returncode == 0, done.stderr
    return Cost(statistics.median(times), peaks.client_megabytes, peaks.host_megabytes)


def _figures(what: str, usual: Cost, large: Cost) -> Iterator[Figure]:
    detail = f"{large.seconds:.2f} s; a tenth takes {usual.seconds:.2f} s"
    yield Figure(what, large.seconds / usual.seconds, "x", detail, at_most=MOST_TIME)
    for side, before, after in zip(("client", "host"), usual[1:], large[1:], strict=True):
        detail = f"{after:.0f} and {before:.0f} MB"
        yield Figure(f"  memory of the {side}", after / before, "x", detail, at_most=MOST_MEMORY)
