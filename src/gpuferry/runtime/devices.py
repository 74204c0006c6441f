"""The same few operations on TensorFlow, PyTorch and JAX, for the scripts that check a GPU.

Those scripts run in environments as old as Python 3.6, and import this file from their own folder.
"""

import glob
import importlib
import importlib.util
import sys
from typing import Any, Dict, List, Type


class Device:
    """One GPU of a framework's, or with `gpu=None` its CPU. Raises if there is no such GPU."""

    def __init__(self, module: Any, gpu: "int | None") -> None:
        self.module = module
        self.gpu = gpu

    def put(self, array: Any) -> Any:
        raise NotImplementedError

    def fetch(self, tensor: Any) -> Any:
        raise NotImplementedError

    def wait(self, tensor: Any) -> None:
        """Wait until `tensor` has been computed."""
        self.fetch(tensor[(0,) * len(tensor.shape)])

    def multiply(self, left: Any, right: Any) -> Any:
        """Multiply at full precision, which for float32 is not every framework's default."""
        return left @ right

    def add(self, left: Any, right: Any) -> Any:
        return left + right

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

    def convolve(self, images: Any, kernels: Any) -> Any:
        """Convolve images with kernels, both with their channels first."""
        raise NotImplementedError


class TensorFlow(Device):
    def __init__(self, module: Any, gpu: "int | None") -> None:
        super().__init__(module, gpu)
        if not module.executing_eagerly():
            module.compat.v1.enable_eager_execution()
        if gpu is not None and len(module.config.experimental.list_physical_devices("GPU")) <= gpu:
            raise RuntimeError("TensorFlow lists no GPU")
        self._name = "/CPU:0" if gpu is None else f"/GPU:{gpu}"

    def put(self, array: Any) -> Any:
        with self.module.device(self._name):
            return self.module.identity(array)

    def fetch(self, tensor: Any) -> Any:
        return tensor.numpy()

    def wait(self, tensor: Any) -> None:
        with self.module.device(self._name):
            super().wait(tensor)

    def multiply(self, left: Any, right: Any) -> Any:
        switch = getattr(self.module.config.experimental, "enable_tensor_float_32_execution", None)
        if switch:
            switch(False)
        with self.module.device(self._name):
            return left @ right

    def add(self, left: Any, right: Any) -> Any:
        with self.module.device(self._name):
            return left + right

    def cast(self, tensor: Any, dtype: str) -> Any:
        with self.module.device(self._name):
            return self.module.cast(tensor, dtype)

    def convolve(self, images: Any, kernels: Any) -> Any:
        tf = self.module
        with tf.device(self._name):
            images = tf.transpose(images, (0, 2, 3, 1))
            kernels = tf.transpose(kernels, (2, 3, 1, 0))
            return tf.transpose(tf.nn.conv2d(images, kernels, [1, 1, 1, 1], "VALID"), (0, 3, 1, 2))


class PyTorch(Device):
    def put(self, array: Any) -> Any:
        return self.module.from_numpy(array).to(
            "cpu" if self.gpu is None else f"cuda:{self.gpu}", copy=True
        )

    def fetch(self, tensor: Any) -> Any:
        return tensor.cpu().numpy()

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(self.module, dtype))

    def convolve(self, images: Any, kernels: Any) -> Any:
        return self.module.nn.functional.conv2d(images, kernels)


class Jax(Device):
    def __init__(self, module: Any, gpu: "int | None") -> None:
        super().__init__(module, gpu)
        self._device = module.devices("cpu" if gpu is None else "gpu")[gpu or 0]

    def put(self, array: Any) -> Any:
        return self.module.device_put(array, self._device)

    def fetch(self, tensor: Any) -> Any:
        return self.module.device_get(tensor)

    def wait(self, tensor: Any) -> None:
        tensor.block_until_ready()

    def multiply(self, left: Any, right: Any) -> Any:
        return self.module.numpy.matmul(
            left, right, precision="highest" if left.dtype.itemsize > 2 else None
        )

    def convolve(self, images: Any, kernels: Any) -> Any:
        return self.module.lax.conv(images, kernels, (1, 1), "VALID")


FRAMEWORKS: Dict[str, Type[Device]] = {"tensorflow": TensorFlow, "torch": PyTorch, "jax": Jax}


def device(framework: str, gpu: "int | None") -> Device:
    return FRAMEWORKS[framework](importlib.import_module(framework), gpu)


def installed() -> List[str]:
    """Return the installed frameworks, without a TensorFlow that is only there to read data."""
    found = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    is_cpu_build = any(glob.glob(f"{folder}/tensorflow_cpu-*") for folder in sys.path)
    return found[1:] if is_cpu_build and found[1:] else found


# The first two are the framework's own kernels, which can fail where cuBLAS and cuDNN work.
OPERATIONS = {
    "add": "elementwise sum",
    "cast": "cast",
    "multiply": "matrix product",
    "convolve": "convolution",
}


def relative_error(on: Device, operation: str) -> float:
    """Return how far one of `OPERATIONS` is from numpy's answer in double precision."""
    numpy = importlib.import_module("numpy")
    random = numpy.random.RandomState(0)
    expected: Any
    if operation == "convolve":
        left, right = random.randn(4, 16, 34, 34), random.randn(8, 16, 3, 3)
        expected = sum(
            numpy.einsum("nchw,kc->nkhw", left[:, :, y : y + 32, x : x + 32], right[:, :, y, x])
            for y in range(3)
            for x in range(3)
        )
    else:
        left, right = random.randn(256, 256), random.randn(256, 256)
        expected = {"add": left + right, "cast": left, "multiply": left @ right}[operation]
    first, second = (on.put(array.astype("float32")) for array in (left, right))
    result = on.fetch(getattr(on, operation)(first, "float16" if operation == "cast" else second))
    return float(abs(result - expected).max() / abs(expected).max())


# float16 has ten mantissa bits, as has TensorFloat-32, which a convolution may use.
TOLERANCE = 5e-3
