"""Scripts for the real frameworks."""

import shutil
from pathlib import Path

from tests.bed import needs

_HERE = Path(__file__).parent


def python_with(framework):
    return f"--python={needs.framework(framework)}"


def add_job(lab, name):
    return Path(shutil.copy(_HERE / "jobs" / name, lab.project))


def add_example(lab, name):
    shutil.copytree(_HERE.parents[1] / "examples" / name, lab.project, dirs_exist_ok=True)
