"""Starts a borrowing script in the user's own Python, which need not have gpuferry.

Usage: script.py FILE [ARG...], or script.py -m MODULE [ARG...]
"""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from types import TracebackType
from typing import Any

ACCESS_VARIABLE = "FERRY_TICKET"

_HAS_GPU = "import tensorflow as tf; exit(not tf.config.list_physical_devices('GPU'))"


def has_own_gpu(python: str) -> bool:
    """Say whether that Python's TensorFlow has a GPU, without importing it in this process."""
    return subprocess.run([python, "-c", _HAS_GPU], capture_output=True).returncode == 0


def _main(words: list[str]) -> None:
    sys.path[0] = os.getcwd() if words[0] == "-m" else os.path.dirname(os.path.realpath(words[0]))
    _import_gpuferry()
    inside = importlib.import_module("gpuferry.borrowing.inside")
    inside.begin(json.loads(os.environ.pop(ACCESS_VARIABLE)))
    report = sys.excepthook
    sys.excepthook = lambda kind, error, frames: report(
        kind, error.with_traceback(_the_scripts(frames)), _the_scripts(frames)
    )
    pid = os.getpid()
    try:
        _run(words)
    except SystemExit as end:
        if end.code not in (None, 0) or os.getpid() != pid:  # a fork cannot use the link
            raise
    inside.raise_pending_error()


def _run(words: list[str]) -> None:
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


def _import_gpuferry() -> None:
    """Import this copy of gpuferry, without exposing the packages installed beside it."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    spec: Any = importlib.util.spec_from_file_location("gpuferry", path)
    sys.modules["gpuferry"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["gpuferry"])


def _the_scripts(frames: "TracebackType | None") -> "TracebackType | None":
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    _main(sys.argv[1:])
