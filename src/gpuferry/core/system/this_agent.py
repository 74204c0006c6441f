"""Tells an agent its host's name, where its files are, and how to start another copy of itself."""

from __future__ import annotations

import os
import sys

PACKAGE_FOLDER = os.path.abspath(os.path.join(__file__, "..", "..", ".."))  # gpuferry/
RUNTIME_FOLDER = os.path.join(PACKAGE_FOLDER, "runtime")

# -I and -S shut out the user's PYTHON* variables and packages; -X utf8 overrides the locale.
PYTHON_FLAGS = ("-I", "-S", "-X", "utf8")
_HOST_VARIABLE = "_FERRY_HOST"  # set at boot, and inherited by all the agent's processes


def agent_command(role: str, *arguments: str) -> list[str]:
    main = os.path.join(PACKAGE_FOLDER, "agent", "__main__.py")
    return [sys.executable, *PYTHON_FLAGS, main, role, *arguments]


def host_name() -> str:
    """Return the name that the user knows this host by, which is often not its own hostname."""
    return os.environ.get(_HOST_VARIABLE) or os.uname().nodename


def set_host_name(name: str) -> None:
    os.environ[_HOST_VARIABLE] = name
