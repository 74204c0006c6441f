"""Real TensorFlow stacks, built through ssh for a stand-in GPU. Each is several gigabytes."""

import os
import re

import pytest

pytestmark = [pytest.mark.stacks, pytest.mark.timeout(1800)]

# With no driver TensorFlow never gets as far as its CUDA libraries, so call its own loader.
LOAD_LIBRARIES = r"""
import ctypes, glob, mmap, os, re, sys
import tensorflow as tf

top = os.path.dirname(tf.__file__)
for path in glob.glob(top + "*/**/*tensorflow*.so*", recursive=True):
    if os.path.getsize(path) < 10**7: continue
    with open(path, "rb") as file:
        text = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        names = set(re.findall(rb"_ZN\w{20,70}TryDlopenCUDALibrariesEv(?=\0)", text))
    for name in names:
        loader = getattr(ctypes.CDLL(path), name.decode(), None)
        if loader:
            loader(ctypes.create_string_buffer(64))  # room for the status that it returns
            print("python", "%d.%d" % sys.version_info[:2], "tensorflow", tf.__version__)
            sys.exit()
sys.exit("found no loader")
"""


@pytest.mark.parametrize(
    ("requirements", "driver"),
    [
        ("tensorflow==2.3.*", "450.80.02"),
        ("tensorflow==2.12.0 tensorflow_datasets", "520.61.05"),
        ("tensorflow==2.16.1", "550.54.14"),
        ("tensorflow==2.21.0", "550.54.14"),
        ("tensorflow==2.22.0", "550.54.14"),
    ],
)
def test_every_cuda_library_loads(lab, requirements, driver):
    gpus = lab.gpus(1)
    gpus.driver, gpus[0].capability = driver, "7.5"
    gpus.publish()
    lab.host(gpus=gpus, env={"UV_DEFAULT_INDEX": os.environ.get("UV_DEFAULT_INDEX")})
    lab.write("requirements.txt", requirements.replace(" ", "\n"))
    lab.write(
        "check.py", "import tensorflow_metadata\n" * ("datasets" in requirements) + LOAD_LIBRARIES
    )
    verbose = ("--env", "TF_CPP_VMODULE=dso_loader=1", "--env", "TF_CPP_MIN_LOG_LEVEL=0")

    done = lab.ferry("run", "--on", "gpu6", *verbose, "check.py")

    opened = set(re.findall(r"Successfully opened dynamic library (\S+)", done.stderr))
    failed = set(re.findall(r"Could not load dynamic library '(libcu[^']+)'", done.stderr))
    print(f"\n{done.stdout.strip()}: {' '.join(sorted(opened))}")
    assert "rule out the planned versions" not in done.stderr
    assert failed <= {"libcuda.so.1"}  # the driver's
    wanted = {"libcudart", "libcublas", "libcufft", "libcusolver", "libcusparse", "libcudnn"}
    assert wanted <= {name.partition(".")[0] for name in opened}, done.stderr
