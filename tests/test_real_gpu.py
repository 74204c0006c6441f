"""On real hardware, with no network: `make test-gpu GPU_PYTHON=an/interpreter/with/a/framework`."""

import os
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

PYTHON = ("--python", os.environ.get("FERRY_TEST_GPU_PYTHON") or sys.executable)

COUNT_AFTER_PICKING = """
import ctypes, os
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3,4,5,6,7"
cuda, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
assert cuda.cuDeviceGetUuid_v2(uuid, 0) == 0
print(count.value, uuid.raw.hex())
"""


@pytest.fixture
def free_gpus(lab):
    lab.env.update({name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ})
    free = [gpu for gpu in lab.json("gpus") if gpu["state"] == "free"]
    assert free, "this machine has no free NVIDIA GPU"
    return free


def test_a_lease_keeps_a_second_job_waiting(lab, free_gpus):
    holders = [lab.detach("--", "sleep", "300") for _ in free_gpus]
    for holder in holders:
        lab.until(holder, "running")
    waiter = lab.detach("--", "true")
    lab.until(waiter, "queued")
    lab.ferry("cancel", *holders)
    lab.ferry("wait", waiter)


def test_cuda_shows_a_job_only_its_own_gpu(lab, free_gpus):
    lab.write("count.py", COUNT_AFTER_PICKING)
    out = lab.ferry("run", "--gpu-ids", str(free_gpus[-1]["index"]), "count.py").stdout
    [leased] = lab.json("show", "latest")["gpus"]
    assert out.split() == ["1", leased["uuid"][4:].replace("-", "")]


def test_doctor(lab, free_gpus):
    passed = {f["check"] for f in lab.json("doctor", *PYTHON) if f["status"] == "ok"}
    assert "device query" in passed and any(check.endswith("convolution") for check in passed)


def test_bench(lab, free_gpus):
    [device] = lab.json("bench", *PYTHON)["devices"]
    assert device["fp32_tflops"]["median"] > 0.5 and device["copy_gb_s"]["median"] > 0.5
