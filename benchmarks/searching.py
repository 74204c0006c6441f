"""What `--stop-early` saves on a Keras search, and what a second host saves on a sweep."""

import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from tests.bed import needs
from tests.bed.gpus import StandInGpus
from tests.bed.lab import Lab

EPOCHS = 20
GRID = ("--grid=lr=0.003,0.03,0.3", "--grid=width=16,64,256", "--grid=momentum=0.0,0.5,0.9")
SCRIPT = f"""\
import sys
import keras, numpy

lr, width, momentum = map(float, sys.argv[1:])
keras.utils.set_random_seed(0)
x = numpy.random.normal(size=(24_000, 20)).astype("float32")
hidden = numpy.tanh(x @ numpy.random.normal(size=(20, 32)) / 2)
y = (hidden @ numpy.random.normal(size=(32, 10))).argmax(1)
dense = keras.layers.Dense
model = keras.Sequential([*(dense(int(width), "relu") for _ in "ab"), dense(10, "softmax")])
model.compile(keras.optimizers.SGD(lr, momentum), "sparse_categorical_crossentropy")
log = keras.callbacks.CSVLogger("log.csv")
model.fit(x, y, 64, {EPOCHS}, verbose=0, validation_split=0.2, callbacks=[log])
"""


def measure(lab: Lab) -> Iterator[Figure]:
    for name in "ab":
        lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1))
    one, two = (_time_of_sweep(lab, on) for on in ("a", "a,b"))
    yield Figure(
        "a sweep on two hosts", two / one, "x", f"{two:.1f} s; on one {one:.1f} s", at_most=0.6
    )

    lab.write("train.py", SCRIPT)
    (everything, all_epochs), (early, epochs) = _search(lab), _search(lab, "--stop-early")
    detail = f"{epochs} epochs; the full search {all_epochs}"
    yield Figure("--stop-early on 27 trials", epochs / all_epochs, "x", detail, at_most=0.4)
    place = everything.index(early[0]) + 1
    yield Figure("  its best trial's place in the full search", place, "", at_most=3)


def _time_of_sweep(lab: Lab, on: str) -> float:
    """The trials sleep, since hosts that share two cores could not compute side by side."""
    lab.ferry("sweep", "--on", on, "--grid=n=1,2", "--", "echo", "{n}")
    began = time.perf_counter()
    lab.ferry("sweep", "--on", on, "--grid=n=1..8", "--", "sh", "-c", "sleep 2", "{n}")
    return time.perf_counter() - began


def _search(lab: Lab, *options: str) -> tuple[list[dict[str, str]], int]:
    """Return the trials' values, the best first, and the epochs that they ran."""
    where = (
        "--on=a",
        "--gpus=0",
        "--python",
        needs.framework("tensorflow"),
        "--env=OMP_NUM_THREADS=1",
    )
    script = ("train.py", "{lr}", "{width}", "{momentum}")
    lab.ferry("sweep", *where, *GRID, "--metric=val_loss", *options, *script)
    results = lab.json("show", "latest")["results"]
    epochs = sum(int(trial["metrics"]["epoch"]) + 1 for trial in results)
    return [trial["parameters"] for trial in results], epochs
