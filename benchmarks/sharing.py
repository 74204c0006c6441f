"""A shared host: the gap between queued jobs, a large sweep, and a look at many hosts."""

import itertools
import statistics
import time

from benchmarks import launch
from benchmarks.figures import Figure, medians
from tests.bed.gpus import StandInGpus

JOBS = 30
HOSTS = 20
_RELAY = {"round_trip_s": 0.03}


def measure(lab):
    gpus = StandInGpus(lab.folder / "gpus", 1, ["nvml"])
    lab.host("gpu0", gpus=gpus, relay=_RELAY)
    lab.configure('default = "gpu0"')
    launch.write_project(lab)
    stamps = lab.folder / "stamps"
    lab.write(
        "train.py",
        f"""
        import time
        began = time.time()
        time.sleep(0.5)
        print(began, time.time(), file=open("{stamps}", "a"), flush=True)
        """,
    )
    yield _gap("between queued jobs", stamps, lambda: _queue_jobs(lab))
    trials = ("sweep", "--no-pull", "--grid", f"x=1..{JOBS}", "train.py", "{x}")
    yield _gap("between a sweep's trials", stamps, lambda: lab.ferry(*trials))
    yield _submitting(lab)
    yield from _surveying(lab, gpus)


def _queue_jobs(lab):
    holder = lab.detach("--", "sleep", "300")
    jobs = [lab.detach("train.py") for _ in range(JOBS)]
    lab.ferry("cancel", holder)
    lab.ferry("wait", "--no-pull", jobs[-1])


def _gap(what, stamps, run):
    stamps.write_text("")
    run()
    spans = [list(map(float, line.split())) for line in stamps.read_text().splitlines()]
    gaps_ms = [(later[0] - earlier[1]) * 1000 for earlier, later in itertools.pairwise(spans)]
    detail = f"the longest of {len(gaps_ms)}; the median is {statistics.median(gaps_ms):.0f} ms"
    return Figure(f"GPU idle {what}", max(gaps_ms), "ms", detail, at_most=200)


def _submitting(lab):
    holder = lab.detach("--", "sleep", "300")

    def submit(size):
        seconds = _timed(lab, "sweep", "-d", "--grid", f"x=1..{size}", "train.py", "{x}")
        lab.ferry("cancel", "latest")
        return seconds

    large, small = medians(lambda: submit(1000), lambda: submit(10))
    lab.ferry("cancel", holder)
    detail = f"{large * 1000:.0f} ms; 10 trials {small * 1000:.0f} ms"
    return Figure("submitting 1,000 trials", large / small, "x", detail, at_most=5)


def _surveying(lab, gpus):
    names = [f"gpu{number}" for number in range(HOSTS)]
    for name in names[1:]:
        lab.host(name, gpus=gpus, relay=_RELAY)

    def look(hosts):
        return _timed(lab, "gpus", "--on", ",".join(hosts))

    many, one = medians(lambda: look(names), lambda: look(names[:1]))
    detail = f"{many * 1000:.0f} ms; one host {one * 1000:.0f} ms"
    yield Figure(f"gpus over {HOSTS} hosts", many / one, "x", detail, at_most=3)


def _timed(lab, *arguments):
    time.sleep(0.5)  # for the last command's processes to end
    began = time.perf_counter()
    done = lab.ferry(*arguments)
    assert "warning" not in done.stderr, done.stderr
    return time.perf_counter() - began
