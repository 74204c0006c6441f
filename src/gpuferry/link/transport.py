"""Defines transports, which supply the command that starts an agent, and the local transport."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.link import bundle

USE_ANOTHER_ROOT = "free some space there, or set `root` for this target in your configuration"


class Unprepared(FerryError):
    """The target lacks what an agent needs, and the transport may be able to provide it."""


class Transport(Protocol):
    name: str
    agent_may_linger: bool
    unwritable_root_hint: str

    def command(self) -> list[str]:
        """Return a command whose stdin and stdout lead to a Python that runs the boot code."""

    def lane_command(self, held: ExitStack) -> list[str] | None:
        """Return a command like `command` that needs no login, if there is room for one more.

        Its place on the connection is kept until `held` closes.
        """

    def settled(self) -> None:
        """Note that connecting is over: the agent has answered, or the command has ended."""

    def drop_if_dead(self, patience_s: float) -> bool:
        """Check a connection that has gone silent, and return True if it has been given up."""

    def prepare(self, say: Callable[[str], None], *, for_job: bool) -> bool:
        """Provide what the target lacks after `Unprepared`. Return False if it may not."""

    def close(self) -> None:
        """Note that no further command will be asked for."""

    def explain(self, exit_status: int, stderr: str) -> FerryError:
        """Return why the command ended. `LinkLost` means that trying again may help."""


class LocalTransport:
    name = "local"
    agent_may_linger = False  # the next command may come with other limits, or another cgroup
    unwritable_root_hint = USE_ANOTHER_ROOT

    def command(self) -> list[str]:
        if sys.platform != "linux":
            raise FerryError("jobs run only on Linux", "--on with the name of a Linux host")
        return [sys.executable, *bundle.python_arguments()]

    def lane_command(self, held: ExitStack) -> list[str] | None:
        return None

    def settled(self) -> None:
        pass

    def drop_if_dead(self, patience_s: float) -> bool:
        return False

    def prepare(self, say: Callable[[str], None], *, for_job: bool) -> bool:
        return False

    def close(self) -> None:
        pass

    def explain(self, exit_status: int, stderr: str) -> FerryError:
        return LinkLost(f"ferry's agent ended with status {exit_status}: {last_line(stderr)}")


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip() or "it gave no reason"
