"""Patches TensorFlow and Keras so that they use a borrowed GPU.

It runs in the script's own Python, 3.9 or newer, and imports nothing of ferry's but `runtime`.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from gpuferry.borrowing.inside import connecting
from gpuferry.borrowing.inside.lender import Lender
from gpuferry.borrowing.inside.patches import Patches
from gpuferry.runtime.library._ferry_hooks import after_import

# The oldest and newest releases on which the tests pass.
TESTED = {"tensorflow": ((2, 19), (2, 22)), "keras": ((3, 16), (3, 16))}

_current: list[tuple[Lender, Patches]] = []


def begin(access: dict[str, Any]) -> None:
    """Patch each library once it is imported, so that the script can set variables first."""
    lender, patches = loan = Lender(access), Patches()
    _current[:] = [loan]

    imported = set()

    def patch(module: Any) -> None:
        if loan not in _current:
            return
        imported.add(module.__name__)
        if module.__name__ == "tensorflow":
            _say_if_untested("tensorflow")
            connecting.install(module, lender, patches)
        # TensorFlow and Keras import each other, so either may finish importing last.
        if imported == set(TESTED) and sys.modules["keras"].backend.backend() == "tensorflow":
            keras = import_module(f"{__name__}.keras")
            keras.adapt(lender, patches)
            if _is_tested("tensorflow") and not _say_if_untested("keras"):
                keras.stop_waiting_for_each_step(lender, patches)

    for name in TESTED:
        after_import(name, patch)


def end() -> None:
    while _current:
        lender, patches = _current.pop()
        try:
            lender.raise_pending_error()
        finally:
            patches.undo()
            lender.hang_up()


def raise_pending_error() -> None:
    for lender, _ in _current:
        lender.raise_pending_error()


def would_spoil_variables() -> bool:
    return "tensorflow" in sys.modules and connecting.would_spoil_variables()


def is_active() -> bool:
    return bool(_current)


def is_connected() -> bool:
    return any(lender.answers() for lender, _ in _current)


def _is_tested(name: str) -> bool:
    oldest, newest = TESTED[name]
    return oldest <= tuple(map(int, sys.modules[name].__version__.split(".")[:2])) <= newest


def _say_if_untested(name: str) -> bool:
    if _is_tested(name):
        return False
    print(
        f"ferry: {name} {sys.modules[name].__version__} is not a tested release, so the patches "
        "that speed up `fit` are off, and each step waits for the link",
        file=sys.stderr,
    )
    return True
