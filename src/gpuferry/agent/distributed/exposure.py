"""Whether a framework's open ports are worth a warning here."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.processes import owner_of

WARNING = (
    "the framework's own ports have no authentication: while the job runs, other users who reach "
    "them can read its data or run code as you"
)

_PEOPLE = range(1000, 60000), range(65536, 2**32 - 2)  # user ids that are no service's


def has_other_users() -> bool:
    """Anyone who has a process here, or a home beside this user's."""
    owners = {owner_of(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    with suppress(OSError), os.scandir(Path.home().parent) as homes:
        owners.update(home.stat().st_uid for _, home in zip(range(20), homes))
    others = owners - {os.geteuid(), None}
    return any(owner in ids for owner in others for ids in _PEOPLE)
