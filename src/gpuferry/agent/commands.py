"""How the agent starts another copy of itself."""

from __future__ import annotations

import os
import sys

# Isolated from the user's PYTHON* variables and site packages, whatever the locale.
PYTHON_FLAGS = ("-ISX", "utf8")


def agent_command(role: str, *arguments: str) -> list[str]:
    main = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
    return [sys.executable, *PYTHON_FLAGS, main, role, *arguments]
