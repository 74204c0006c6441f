"""Takes the measurements of `ferry bench`, as a job, and prints a line of JSON for each.

Weights and data are random. Nothing is downloaded, and nothing is sent anywhere.
"""

import importlib
import importlib.util
import json
import os
import sys
import time
from typing import Any, Callable, List, NamedTuple

devices, networks = __import__("devices"), __import__("networks")

SUITE = 1


class Scale(NamedTuple):
    side: int
    batch: int
    matrix: int
    megabytes: int
    seconds: float  # for each measurement


SCALES = {"full": Scale(256, 32, 8192, 1024, 8.0), "quick": Scale(32, 8, 512, 32, 0.5)}


def report(**measurement: Any) -> None:
    print("MEASUREMENT", json.dumps(measurement), flush=True)


def rates(step: Callable[[], Any], work: float, seconds: float) -> List[float]:
    """Return `work` per second for five passes or more, after a first pass that compiles."""
    step()
    found: List[float] = []
    deadline = time.perf_counter() + seconds
    while len(found) < 5 or (time.perf_counter() < deadline and len(found) < 500):
        began = time.perf_counter()
        step()
        found.append(work / (time.perf_counter() - began))
    return found


def measure_network(device: Any, keras: Any, numpy: Any, network: Any, scale: Scale) -> None:
    model = keras.Model(*network(keras.layers, scale.side))
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    inputs, targets = (
        device.put(numpy.random.rand(scale.batch, *shape[1:]).astype("float32"))
        for shape in (model.input_shape, model.output_shape)
    )
    # The batch is already on the device. Each step fetches a few numbers, which awaits its work.
    steps = {
        "inference": lambda: numpy.asarray(model.predict_on_batch(inputs)),
        "training": lambda: float(model.train_on_batch(inputs, targets)),
    }
    for kind, step in steps.items():
        name = network.__name__.replace("_", "-")
        report(kind=kind, name=name, rates=rates(step, scale.batch, scale.seconds))


def measure_hardware(device: Any, numpy: Any, scale: Scale) -> None:
    def measure(name: str, step: Callable[[], Any], work: float) -> None:
        found = rates(lambda: device.wait(step()), work, scale.seconds / 4)
        report(kind="hardware", name=name, gpu=device.gpu, rates=found)

    def measure_product(name: str, precision: str) -> None:
        matrix = device.put(numpy.random.rand(scale.matrix, scale.matrix).astype(precision) / 100)
        measure(name, lambda: device.multiply(matrix, matrix), 2 * scale.matrix**3 / 1e12)

    measure_product("fp32_tflops", "float32")
    block = numpy.ones(scale.megabytes * 250_000, "float32")
    left, right = device.put(block), device.put(block.copy())
    measure("memory_gb_s", lambda: device.add(left, right), 3 * block.nbytes / 1e9)
    if device.gpu is not None:  # a CPU has nothing to copy to, and only emulates half precision
        measure_product("fp16_tflops", "float16")
        measure("copy_gb_s", lambda: device.put(block), block.nbytes / 1e9)


def main(scale_name: str) -> None:
    framework = next(iter(devices.installed()), None)
    if framework is None:
        sys.exit(f"{sys.executable} has no TensorFlow, PyTorch or JAX")
    os.environ["KERAS_BACKEND"] = framework
    scale, numpy = SCALES[scale_name], importlib.import_module("numpy")
    leased = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    gpus = range(len(leased.split(","))) if leased else [None]
    all_devices = [devices.device(framework, gpu) for gpu in gpus]  # fails rather than use the CPU
    module = all_devices[0].module
    report(kind="about", suite=SUITE, framework=framework, version=module.__version__)
    if framework == "tensorflow" or importlib.util.find_spec("keras"):
        keras = module.keras if framework == "tensorflow" else importlib.import_module("keras")
        for network in networks.NETWORKS:
            measure_network(all_devices[0], keras, numpy, network, scale)
    for device in all_devices:
        measure_hardware(device, numpy, scale)


if __name__ == "__main__":
    main(sys.argv[1])
