"""A writable copy of the shared environment, for one attempt of a job that changes its packages."""

from __future__ import annotations

import errno
import os
import re
import shlex
from pathlib import Path
from typing import Callable

from gpuferry.agent.env import environments, local_packages, patching, seals
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name

VARIABLE = "FERRY_OWN_ENVIRONMENT"

_LARGE_BYTES = 2**20
_LONGEST_SHEBANG = 127


def if_needed(
    job: Job, shared: Environment, check: Callable[[], None], note: Callable[[str], None]
) -> Environment:
    """Return the environment for the next attempt: a new copy, or the shared one."""
    plan, choice = job.plan, job.plan.variables.get(VARIABLE)
    if not shared.key:
        return shared
    seals.await_audit(shared.prefix, job.id)
    if choice == "0":
        return shared
    if choice:
        why, may_link = f"{VARIABLE} is set", False
    else:
        folders = [job.task.work / plan.folder, *map(Path, local_packages.import_paths(job))]
        found = patching.find(plan.command, plan.setup, folders, job.task.work)
        if not found:
            return shared
        why = f"{found[0]} seems to change installed packages"
        touches_libraries = re.search(r"chmod|patchelf|\.so\b", found[1])
        may_link = seals.modes_bind(shared.prefix) and not touches_libraries
    note(f"copying the environment for this job, since {why}")
    copy = _folder(job, shared)
    files.remove(copy)
    files.private_folder(copy.parent)
    try:
        _copy(str(shared.prefix), str(copy), may_link, check)
        _relocate(copy, shared.prefix)
    except OSError as error:
        files.remove(copy)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise FerryError(
            f"a copy of the environment does not fit on {host_name()}: {error.strerror}",
            f"ferry clean; or --env {VARIABLE}=0, if the job changes no installed package",
        ) from None
    return shared._replace(python=str(copy / "bin" / "python"))


def is_in_use(job: Job) -> bool:
    shared = environments.recorded(job)
    return bool(shared and shared.key and _folder(job, shared).exists())


def release(job: Job, note: Callable[[str], None]) -> None:
    """Remove the job's copy, and warn if the shared environment has changed."""
    shared = environments.recorded(job)
    if not (shared and shared.key):
        return
    files.remove(_folder(job, shared))
    if seals.audit(job.root, shared.prefix, job.id) and job.task.status().started:
        note(
            "warning: the environment that jobs share was changed while this job ran, and later "
            f"jobs get a new one; a job that changes its packages needs --env {VARIABLE}=1"
        )


def _folder(job: Job, shared: Environment) -> Path:
    """Return the copy's place. PATH cannot hold the colon in the id of a distributed job's task."""
    return shared.prefix / seals.COPIES / job.id.replace(":", "-")


def _copy(source: str, target: str, may_link: bool, check: Callable[[], None]) -> None:
    """Copy a folder. Links to bytecode and large libraries stay read-only, and take no room."""
    check()
    os.mkdir(target, 0o700)
    is_top = os.path.basename(os.path.dirname(target)) == seals.COPIES
    for entry in os.scandir(source):
        path = f"{target}/{entry.name}"
        if is_top and entry.name in seals.BOOKKEEPING:
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry), path)
        elif entry.is_dir():
            _copy(entry.path, path, may_link, check)
        else:
            info = entry.stat()
            is_library = ".so." in entry.name or entry.name.endswith((".so", ".a"))
            is_bytecode = entry.name.endswith(".pyc")  # Python replaces it, and never writes in it
            can_share = is_bytecode or (may_link and is_library and info.st_size >= _LARGE_BYTES)
            if not (can_share and _link(entry, path)):
                mode = info.st_mode & 0o777 | 0o200
                files.copy_file(entry.path, path, info.st_size, mode, info.st_mtime_ns)


def _link(entry: os.DirEntry[str], path: str) -> bool:
    try:
        os.link(entry, path)
    except OSError:  # some filesystems have no hard links, or none between folders
        return False
    return True


def _relocate(copy: Path, origin: Path) -> None:
    """Point the console scripts and `activate` at the copy."""
    old, new = os.fsencode(origin), os.fsencode(copy)
    for script in (copy / "bin").iterdir():
        if script.is_symlink() or not script.is_file() or script.stat().st_size > _LARGE_BYTES:
            continue
        content = script.read_bytes()
        if old not in content or b"\0" in content:
            continue
        first, _, rest = content.replace(old, new).partition(b"\n")
        if first.startswith(b"#!" + new) and len(first) > _LONGEST_SHEBANG:
            python = shlex.quote(os.fsdecode(first[2:]))
            first = os.fsencode(f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''")
        script.write_bytes(first + b"\n" + rest)
