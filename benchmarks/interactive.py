"""Work that crosses the link again and again: `borrow`, and remote functions."""

import statistics
import subprocess

from benchmarks.figures import Figure
from tests.bed import needs

ROUND_TRIP_S = 0.02
FITS = 3

_COMMIT = "git init -q && git add package* && git -c user.name=A -c user.email=a@b commit -qm files"
_FIT = """
    import sys, time, keras, numpy as np
    random = np.random.default_rng(0)
    x, y = random.random((60_000, 784), "float32"), random.integers(10, size=60_000)
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    began = time.perf_counter()
    model.fit(x, y, epochs=3, verbose=int(sys.argv[1]))
    print(f"\\n{time.perf_counter() - began}")
"""
_CALLS = """
    import statistics, sys, time, gpuferry

    @gpuferry.remote(on="gpu6")
    def double(number):
        return 2 * number

    def seconds(number):
        if "logging" in sys.argv:
            with open("calls.log", "a") as log:
                print(number, file=log)
        began = time.perf_counter()
        assert double(number) == 2 * number
        return time.perf_counter() - began

    print(statistics.median([seconds(number) for number in range(302)][1:]))
"""


def measure(lab):
    lab.machines("gpu6", relay={"round_trip_s": ROUND_TRIP_S})
    lab.plug_in_laptop()
    yield from _calls(lab)
    yield from _fits(lab)


def _calls(lab):
    lab.write("calls.py", _CALLS)
    for files in (30, 1000):
        for number in range(files):
            lab.write(f"package{number // 20}/module{number}.py", f"NUMBER = {number}\n" * 200)
        subprocess.run(_COMMIT, shell=True, cwd=lab.project, check=True)
        for mode, how in (("still", ""), ("logging", ", one of them edited")):
            call_s = float(lab.python("calls.py", mode).stdout)
            name, detail = f"a warm remote call, {files:,} files{how}", f"{call_s * 1000:.1f} ms"
            limit = 2 if files < 1000 else None
            yield Figure(name, call_s / ROUND_TRIP_S, "x", detail, at_most=limit)


def _fits(lab):
    python = needs.framework("tensorflow")
    lab.write("fit.py", _FIT)

    def seconds(verbose, *command):
        done = lab.ferry(*command, f"--python={python}", "fit.py", verbose)
        return float(done.stdout.split()[-1])

    borrow = ("borrow", "--gpus=0", f"--local-python={python}")
    for verbose, how in (("1", "with its progress bar"), ("0", "silent")):
        rounds = [(seconds(verbose, *borrow), seconds(verbose, "run")) for _ in range(FITS)]
        borrowed, there = map(statistics.median, zip(*rounds, strict=True))
        detail = f"{borrowed:.1f} s; on the host {there:.1f} s"
        yield Figure(f"borrowed fit, {how}", borrowed / there, "x", detail, at_most=1.5)
