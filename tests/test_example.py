"""The example, with real TensorFlow through a real sshd, from an installed ferry."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.bed import needs

CHECKOUT = Path(__file__).parents[1]

pytestmark = [pytest.mark.heavy, pytest.mark.first_contact, pytest.mark.timeout(900)]


def uv(*arguments):
    return subprocess.check_output([find_uv_bin(), "-q", *arguments], text=True).strip()


def uv_cache():
    return subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip()


def wheel(folder):
    uv("build", "--wheel", "--out-dir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    shutil.copytree(
        CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "ferry-runs", "__pycache__")
    )
    git = [
        needs.program("git"),
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{folder.as_uri()}"


def install(lab, source):
    installed = lab.folder / "installed"
    uv("venv", "--python", sys.executable, installed)
    uv("pip", "install", "--python", installed, source(lab.folder / "source"))
    lab.command = [str(installed / "bin" / "ferry")]


def test_it_installs_from_a_git_url(lab):
    install(lab, git_url)
    lab.host()
    assert lab.ferry("run", "--on", "gpu6", "--", "echo", "here").stdout == "here\n"


def test_the_example_trains(lab):
    install(lab, wheel)
    real_index = {
        "UV_DEFAULT_INDEX": os.environ.get("UV_DEFAULT_INDEX"),
        "UV_CACHE_DIR": uv_cache(),
    }
    lab.host(env=real_index)
    for name in ("train.py", "pyproject.toml"):
        shutil.copy(CHECKOUT / "examples" / "mnist" / name, lab.project)

    out = lab.ferry("run", "--on", "gpu6", "--gpus", "0", "train.py").stdout

    assert float(re.search(r"test accuracy: (\S+)", out)[1]) >= 0.9
    assert (lab.runs / "latest" / "learning-curve.png").read_bytes().startswith(b"\x89PNG")
    [python] = lab.folder.glob("gpu6/home/.gpuferry/environments/*/bin/python")
    check = (
        "import keras, train; model = keras.models.load_model('ferry-runs/latest/model.keras'); "
        "assert model.evaluate(*train.load_digits()[1], verbose=0)[1] >= 0.9"
    )
    subprocess.run([python, "-c", check], cwd=lab.project, check=True)
