"""Real TensorFlow stacks, built through ssh for a stand-in GPU. Each is several gigabytes."""

import subprocess

import pytest

pytestmark = [pytest.mark.stacks, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("requirements", "driver"),
    [
        ("tensorflow==2.3.*", "450.80.02"),
        ("tensorflow==2.12.0 tensorflow_datasets", "520.61.05"),
        ("tensorflow==2.14.1 tensorrt", "520.61.05"),
        ("tensorflow==2.16.1", "550.54.14"),
        ("tensorflow==2.21.0", "550.54.14"),
        ("tensorflow==2.22.0", "550.54.14"),
    ],
)
def test_every_cuda_library_loads(lab, requirements, driver):
    gpus = lab.gpus(1)
    gpus.driver, gpus[0].capability = driver, "7.5"
    gpus.publish()
    lab.host(gpus=gpus, env=lab.online)
    options = ["--on", "gpu6", *(f"--with={line}" for line in requirements.split())]

    findings = {f["check"]: f for f in lab.json("doctor", *options, status=1)}

    framework, libraries = findings["tensorflow"], findings["tensorflow CUDA libraries"]
    print(f"\n{framework['detail']}: {libraries['detail']}")
    assert (framework["status"], libraries["status"]) == ("ok", "ok"), findings
    wanted = {"libcudart", "libcublas", "libcufft", "libcusolver", "libcusparse", "libcudnn"}
    assert wanted <= {name.partition(".")[0] for name in libraries["detail"].split()}
    assert findings["tensorflow convolution"]["status"] == "fail"  # the GPU is only a stand-in
    [python] = lab.folder.glob("gpu6/home/.gpuferry/environments/*/bin/python")
    if "datasets" in requirements:
        subprocess.run([python, "-c", "import tensorflow_metadata"], check=True)
    if "tensorrt" in requirements:
        load = ("--", "python", "-c", "import ctypes; ctypes.CDLL('libnvinfer.so.8')")
        lab.ferry("run", *options, "--env", "FERRY_PROVE_GPU=0", *load)
    if "2.3" in requirements:
        old = ("--on", "gpu6", "--gpus", "0", "--python", python)
        assert len(lab.json("bench", "--quick", *old)["tests"]) == 10
