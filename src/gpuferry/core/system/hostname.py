"""What messages call this host."""

import os

_VARIABLE = "_FERRY_HOST"  # set at boot, and inherited by every process of the agent's


def host_name() -> str:
    """The name that the user knows it by, which is often not its own."""
    return os.environ.get(_VARIABLE) or os.uname().nodename


def set_host_name(name: str) -> None:
    os.environ[_VARIABLE] = name
