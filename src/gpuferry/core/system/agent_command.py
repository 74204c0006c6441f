"""The command line with which the agent starts another copy of itself."""

from __future__ import annotations

import os
import sys

PACKAGE_FOLDER = os.path.abspath(os.path.join(__file__, "..", "..", ".."))  # gpuferry/
RUNTIME_FOLDER = os.path.join(PACKAGE_FOLDER, "runtime")

# Isolated from the user's PYTHON* variables and site packages, whatever the locale.
PYTHON_FLAGS = ("-ISX", "utf8")


def agent_command(role: str, *arguments: str) -> list[str]:
    main = os.path.join(PACKAGE_FOLDER, "agent", "__main__.py")
    return [sys.executable, *PYTHON_FLAGS, main, role, *arguments]
