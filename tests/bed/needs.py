"""What a test needs from the machine. In CI, nothing may be missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks what this test needs: {what}")
    pytest.skip(what)


def program(name, package=None):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or missing(f"needs {name}: apt-get install {package or name}, or make test-all")


def root():
    program("unshare", "util-linux")
    if os.geteuid() != 0 or subprocess.run(["unshare", "-mup", "--fork", "true"]).returncode:
        missing("needs root, to make namespaces and users: sudo make test-all")


def framework(name):
    """The Python of an environment that has it."""
    python = Path(sys.prefix, name, "bin/python")
    return str(python) if python.exists() else missing(f"needs {name}: make test-all")


def oldest_python():
    return os.environ.get("FERRY_TEST_PYTHON38") or missing("needs Python 3.8: make test-all")
