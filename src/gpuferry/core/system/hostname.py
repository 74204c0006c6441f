"""The name by which messages call this host."""

import os

_VARIABLE = "_FERRY_HOST"  # set at boot, and inherited by all the agent's processes


def host_name() -> str:
    """Return the name that the user knows this host by, which is often not its own hostname."""
    return os.environ.get(_VARIABLE) or os.uname().nodename


def set_host_name(name: str) -> None:
    os.environ[_VARIABLE] = name
