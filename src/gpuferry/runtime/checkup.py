"""Checks an environment for `ferry doctor`, as a job, and prints a line of JSON for each check."""

import ctypes
import glob
import importlib
import importlib.util
import json
import mmap
import os
import re
import subprocess
import sys
from typing import Any

devices = __import__("devices")

_DRIVER_FIX = "`ferry env SCRIPT`, without --python, shows what fits this GPU and driver"


def report(check: str, status: str, detail: str, fix: "str | None" = None) -> None:
    finding = {"check": check, "status": status, "detail": detail, "fix": fix}
    print("FINDING", json.dumps(finding), flush=True)


def check_environment() -> None:
    installed = devices.installed()
    if not installed:
        report(
            "framework",
            "fail",
            f"{sys.executable} has no TensorFlow, PyTorch or JAX",
            "--python with one that has, or leave --python out",
        )
    for name in installed:  # one process for each framework, since each takes the whole GPU
        if subprocess.run([sys.executable, __file__, name]).returncode:
            report(name, "fail", "it crashed", "-v shows its output")


def check_framework(name: str) -> None:
    gpus = len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    try:
        module = importlib.import_module(name)
    except Exception as error:
        report(name, "fail", f"it does not import: {_first_line(error)}", "install it again")
        return
    report(name, "ok", f"{module.__version__} on Python {sys.version.split()[0]}")
    _check_keras(name, module)
    for operation, label in devices.OPERATIONS.items():
        check = f"{name} {label}"
        if not gpus:
            report(check, "skipped", "no GPU")
        for gpu in range(gpus):
            which = f"GPU {gpu + 1} of {gpus}: " if gpus > 1 else ""
            try:
                off = devices.relative_error(devices.device(name, gpu), operation)
            except Exception as error:
                report(check, "fail", which + _first_line(error), _DRIVER_FIX)
                continue
            detail = f"{which}off the CPU's by {off:.1e}"
            if off < devices.TOLERANCE:
                report(check, "ok", detail)
            else:
                report(check, "fail", detail, "take this GPU out of use: it computes wrongly")
    if not gpus:
        report(f"{name} CUDA libraries", "skipped", "no GPU")
        return
    _check_libraries(name)
    if name == "tensorflow" and tuple(map(int, module.__version__.split(".")[:2])) >= (2, 11):
        _check_xla(module)


def _check_xla(tf: Any) -> None:
    """Check XLA, which optimizers use from 2.11. It needs `ptxas`, and `libdevice` for powers."""
    try:
        values = devices.device("tensorflow", 0).put([1.5, 2.5])
        with tf.device("/GPU:0"):
            tf.function(lambda x: x**x, jit_compile=True)(values).numpy()
    except Exception as error:
        fix = "let ferry build the environment, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=CUDA"
        report("tensorflow XLA", "fail", _first_line(error), fix)
    else:
        report("tensorflow XLA", "ok", "it compiles for the GPU")


def _check_keras(name: str, module: Any) -> None:
    os.environ["KERAS_BACKEND"] = name
    if importlib.util.find_spec("keras") or name == "tensorflow":
        try:
            keras = module.keras if name == "tensorflow" else importlib.import_module("keras")
            version = getattr(keras, "__version__", None) or __import__("keras").__version__
            report(f"{name} keras", "ok", version)
        except Exception as error:
            report(f"{name} keras", "warn", _first_line(error), "a Keras that suits this version")


def _check_libraries(name: str) -> None:
    check = f"{name} CUDA libraries"
    missing = []
    if name == "tensorflow":
        verbose = {**os.environ, "TF_CPP_VMODULE": "dso_loader=1", "TF_CPP_MIN_LOG_LEVEL": "0"}
        command = [sys.executable, __file__, "load"]
        log = subprocess.run(command, env=verbose, stderr=subprocess.PIPE).stderr.decode(
            errors="replace"
        )
        loaded = re.findall(r"Successfully opened dynamic library (\S+)", log)
        missing = re.findall(r"Could not load dynamic library '(libcu(?!da\.so)[^']+)'", log)
    else:  # PyTorch and JAX load their CUDA libraries at start-up, or fail to start
        with open("/proc/self/maps") as maps:
            loaded = re.findall(r"/(lib(?:cu(?!da\.so|rl)|nccl)[a-zA-Z]+\.so[.\d]*)", maps.read())
    if missing or not loaded:
        detail = "cannot load " + ", ".join(sorted(set(missing))) if missing else "it loads none"
        report(check, "fail", detail, "let ferry build the environment, or --module auto")
    else:
        report(check, "ok", " ".join(sorted(set(loaded))))


def load_tensorflows_libraries() -> None:
    """Call TensorFlow's CUDA library loader directly, since an earlier failure would skip it."""
    top = os.path.dirname(importlib.import_module("tensorflow").__file__ or "")
    for path in sorted(
        glob.glob(top + "*/**/*tensorflow*.so*", recursive=True), key=os.path.getsize
    ):
        if os.path.getsize(path) < 10**7:
            continue
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            symbols = set(re.findall(rb"_ZN\w{20,70}TryDlopenCUDALibrariesEv(?=\0)", content))
        for symbol in symbols:
            loader = getattr(ctypes.CDLL(path), symbol.decode(), None)
            if loader:
                loader(ctypes.create_string_buffer(64))  # the buffer receives the returned status
                return


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


if __name__ == "__main__":
    if len(sys.argv) == 1:
        check_environment()
    elif sys.argv[1] == "load":
        load_tensorflows_libraries()
    else:
        check_framework(sys.argv[1])
