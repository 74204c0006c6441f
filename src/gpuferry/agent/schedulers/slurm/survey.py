"""Finds what a user has on a cluster: accounts, partitions, and folders with room for jobs."""

from __future__ import annotations

import math
import os
import pwd
import re
from contextlib import suppress
from pathlib import Path
from typing import Collection, Iterator

from gpuferry.agent.env import profiles
from gpuferry.agent.schedulers.slurm import commands
from gpuferry.agent.store import quotas
from gpuferry.agent.store.root import Root
from gpuferry.core.model.slurm import RootCandidate, UserResources
from gpuferry.core.system.errors import FerryError

# The folders that sites do not purge come first.
_FOLDER_VARIABLES = ("HOME", "WORK", "PROJECT", "SCRATCH", "PSCRATCH", "MYSCRATCH")
_USUAL_PARENTS = ("/work", "/scratch", "/scratch/users", "/scratch/gpfs")


def user_resources(root: Root, cluster: str) -> UserResources:
    user = pwd.getpwuid(os.getuid()).pw_name
    folders = {root.path: root.path}
    for parent in _own_folders(user):
        is_home = parent == Path.home().resolve()
        folders.setdefault(parent / (".gpuferry" if is_home else "gpuferry"), parent)
    measured = [_measure(path, existing) for path, existing in folders.items()]
    accounts = _accounts(user, cluster)
    default = profiles.with_login_variables(os.environ).get("SBATCH_ACCOUNT") or _output(
        "sacctmgr", "-nP", "show", "user", user, "format=DefaultAccount"
    )
    return UserResources(accounts, default.strip() or None, _partitions(accounts), measured)


def _accounts(user: str, cluster: str) -> dict[str, list[str]]:
    """Return each of the user's accounts with its QOS. Some sites allow only `sshare`."""
    associations = ("show", "associations", f"user={user}", f"cluster={cluster}")
    listing = _output("sacctmgr", "-nP", *associations, "format=Account,QOS")
    found: dict[str, list[str]] = {}
    for line in (listing or _output("sshare", "-nPU", "--format=Account,User")).splitlines():
        account, is_row, qos = line.strip().partition("|")
        if is_row and account:
            found.setdefault(account, []).extend(filter(None, qos.split(",") if listing else ()))
    return found


def _partitions(accounts: Collection[str]) -> dict[str, list[str]]:
    """Return the accounts that each partition bars. This works where the nodes are private."""
    found = {}
    for line in _output("scontrol", "--oneliner", "show", "partition").splitlines():
        settings = dict(re.findall(r"(\w+)=(\S+)", line))
        allowed = settings.get("AllowAccounts", "ALL").split(",")
        denied = settings.get("DenyAccounts", "").split(",")
        if settings.get("State") == "UP":
            found[settings["PartitionName"]] = [
                name for name in accounts if name in denied or not {name, "ALL"} & set(allowed)
            ]
    return found


def _output(program: str, *arguments: str) -> str:
    try:
        return commands.run(program, *arguments)
    except FerryError:
        return ""


def _own_folders(user: str) -> Iterator[Path]:
    variables = profiles.with_login_variables(os.environ)
    named = [variables.get(name, "") for name in _FOLDER_VARIABLES]
    for path in map(Path, [*named, *(f"{parent}/{user}" for parent in _USUAL_PARENTS)]):
        with suppress(OSError):
            is_own = path.is_absolute() and path.is_dir() and path.stat().st_uid == os.getuid()
            if is_own and os.access(path, os.W_OK):
                yield path.resolve()


def _measure(root: Path, existing: Path) -> RootCandidate:
    free_bytes, free_files, quota = quotas.room_in(existing)
    return RootCandidate(
        str(root), free_bytes, None if math.isinf(free_files) else int(free_files), quota
    )
