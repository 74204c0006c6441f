"""Errors that are meant for the user, on either side of a connection."""

from __future__ import annotations

import errno

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
AGAIN = "the same command again"  # a hint
NOT_ON_WINDOWS = "ferry does not run on Windows itself; install it inside WSL (wsl --install)"


class FerryError(Exception):
    """An error whose message says what happened and where, and whose `hint` says what to try."""

    exit_status = 125

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.message + (f"\n  try: {self.hint}" if self.hint else "")


class UsageError(FerryError):
    """The command line or a file that the user wrote is wrong."""

    exit_status = 2


class LinkLost(FerryError):
    """The connection failed in a way that a retry may fix."""


class LinkCut(LinkLost):
    """The connection ended when the host may already have read what was sent."""


class LaneLost(LinkLost):
    """One of the extra sessions that carried a transfer has ended."""


class NotYet(FerryError):
    """The host cannot serve the call yet. Retry: it will soon be ready, or will disconnect."""


class NoSuchJob(FerryError):
    """The host has no folder for this job."""


class NewerFormat(FerryError):
    """Something was stored by a later release, and this one must leave it alone."""

    def __init__(self, what: object) -> None:
        super().__init__(f"{what} was written by a newer ferry", "upgrade gpuferry")


class ContentChanged(FerryError):
    """A file's bytes did not match the hash that was announced for them."""


def from_host_failure(error: Exception, host: str) -> FerryError:
    """Turn any exception raised on a host into an error for the user."""
    if isinstance(error, FerryError):
        return error
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        what = "your quota" if error.errno == errno.EDQUOT else "the disk"
        return FerryError(
            f"{what} on {host} is full",
            "ferry clean, or set `root` for this target to a larger disk",
        )
    if isinstance(error, OSError):
        return FerryError(f"on {host}: {error}")
    return FerryError(f"ferry's agent failed on {host}: {type(error).__name__}: {error}")
