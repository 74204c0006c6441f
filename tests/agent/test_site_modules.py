"""CUDA from a site's modules."""

import os

import pytest

from gpuferry.agent.env.site_modules import matching
from gpuferry.core.system.errors import FerryError
from tests.bed import needs

LMOD = "/usr/share/lmod/lmod/init/bash"
SHOW = "import os, tensorflow; print(os.environ['LOADED'])"


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        ("cuda-11.2.0 cuda-11.8.0 cuda-12.1.0 cudnn-12.x-8.8.0 cudnn-11.x-8.9.0", (1, 4)),
        ("CUDA/11.8.0 cuDNN/8.7.0.84-CUDA-11.8.0 cuDNN/8.6.0.1-CUDA-12.0.0 UCX-CUDA/11.9", (0, 1)),
        ("lib/cudnn/8.4.1 lib/cudnn/8.9.7-11 lib/cudnn/9.1.0 devel/cuda/11.8", (3, 1)),
    ],
)
def test_matching(offered, chosen):
    names = offered.split()
    assert matching(names, "11.8", "8.6") == [names[index] for index in chosen]
    with pytest.raises(FerryError, match=r"no module with CUDA 10\.1; it has \S*(cuda|CUDA)"):
        matching(names, "10.1", "7.6")


@pytest.fixture
def site(lab):
    lab.index.add("tensorflow", "2.15.1")
    lab.write("train.py", SHOW)
    lab.write("requirements.txt", "tensorflow==2.15.1")
    lab.configure('default = "gpu6"')
    return lab.host(gpus=lab.gpus(1))


@pytest.mark.heavy
def test_lmod(lab, site):
    if not os.path.exists(LMOD):
        needs.missing("needs Lmod: apt-get install lmod, or make test-all")
    for name in ("cuda/11.8", "cuda/12.2", "cudnn/8.9.7", "gcc/12"):
        (site.home / "modules" / name).parent.mkdir(parents=True, exist_ok=True)
        (site.home / "modules" / f"{name}.lua").write_text(f'append_path("LOADED", "{name}")')
    (site.home / ".profile").write_text(f"echo Welcome; . {LMOD}; module use ~/modules")
    done = lab.ferry("run", "--module", "gcc", "--module", "auto", "train.py")
    assert done.stdout == "gcc/12:cuda/12.2:cudnn/8.9.7\n"
    job = lab.json("show", "latest")
    assert job["packages"] == ["tensorflow==2.15.1"]
    assert job["modules"] == ["gcc", "cuda/12.2", "cudnn/8.9.7"]
    assert (
        "--module step failed"
        in lab.ferry("run", "--module", "cuda/9", "train.py", status=1).stderr
    )


@pytest.mark.heavy
def test_the_unrelated_uenv_of_cscs_is_not_asked_for_modules(lab, site):
    if not os.path.exists(LMOD):
        needs.missing("needs Lmod: apt-get install lmod, or make test-all")
    (site.bin / "uenv").write_text('#!/bin/sh\necho "unknown command $1" >&2; exit 1\n')
    (site.bin / "uenv").chmod(0o755)
    (site.home / "modules").mkdir()
    (site.home / "modules" / "gcc.lua").write_text('setenv("LOADED", "gcc")')
    (site.home / ".profile").write_text(f". {LMOD}; module use ~/modules")
    lab.write("requirements.txt")
    lab.write("train.py", "import os; print(os.environ['LOADED'])")
    assert lab.ferry("run", "--module", "gcc", "train.py").stdout == "gcc\n"


@pytest.mark.heavy
def test_uenv(lab, site):
    (site.home / ".profile").write_text(
        'uenv() { shift; export LOADED="$*"; }\n'
        "alias uenv-avail='echo cuda-11.8.0 cuda-12.2.0 cudnn-11.x-8.9.7 cudnn-12.x-8.9.7'"
    )
    assert (
        lab.ferry("run", "--module", "auto", "train.py").stdout == "cuda-12.2.0 cudnn-12.x-8.9.7\n"
    )
