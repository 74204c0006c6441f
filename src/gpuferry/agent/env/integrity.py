"""Keeps a shared environment as it was built: seals it read-only, and audits it for changes.

Its files are hard links into uv's cache and into other environments, so one write would reach them
all. A seal makes the files and folders read-only, and records a fingerprint of them, which an audit
compares after each job. Root ignores file modes, so while a job of root's is unaudited, the
fingerprint is also compared before each launch. An environment that has changed is retired: the
jobs in it go on, and later jobs get a new one.
"""

from __future__ import annotations

import math
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.store import purges
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, records
from gpuferry.core.system.records import Json

COPIES = ".copies"  # inside the environment, so that `clean` keeps and removes them with it
_SEAL, _RETIRED, _UNAUDITED = "seal.json", "retired", ".unaudited"
BOOKKEEPING = frozenset({COPIES, _SEAL, _RETIRED, _UNAUDITED, "ready.json"})
_LONGEST_AUDIT_S = 0.5
_ALWAYS_AUDITED_FILES = 200


class _OutOfTime(Exception):
    pass


def seal(prefix: Path) -> None:
    """Make an environment read-only, except for its top folder, which holds ferry's records."""
    for folder, _, names in os.walk(prefix):
        for path in (folder, *(f"{folder}/{name}" for name in names)):
            mode = os.lstat(path).st_mode
            # uv opens its lock for writing even to list the packages.
            if mode & 0o222 and not stat.S_ISLNK(mode) and path != f"{prefix}/.lock":
                os.chmod(path, mode & ~0o222)
    prefix.chmod(0o700)
    records.write(prefix / _SEAL, {"fingerprint": _fingerprint(prefix)})


def is_sealed(prefix: Path) -> bool:
    return (prefix / _SEAL).exists()


def is_write_protected(prefix: Path) -> bool:
    """Say whether the system refuses writes. It does not for root, or after a `chmod -R`."""
    return not any(os.access(site, os.W_OK) for site in prefix.glob("lib/*/site-packages"))


def is_retired(prefix: Path) -> bool:
    return (prefix / _RETIRED).exists()


def mark_unaudited(prefix: Path, job_id: str) -> None:
    """Record that a job is about to run in the environment, if file modes cannot stop writes."""
    if is_sealed(prefix) and not is_write_protected(prefix):
        (files.private_folder(prefix / _UNAUDITED) / job_id).touch(0o600)


def is_any_audit_due(root: Root) -> bool:
    """Say whether any environment has an unaudited job. They share files, so any one matters."""
    names = files.names_in(root.environments)
    return any(files.names_in(root.environments / name / _UNAUDITED) for name in names)


def retire_if_changed(root: Root, prefix: Path) -> bool:
    """Retire the environment if it has changed or was never sealed. Say whether it is retired."""
    if is_retired(prefix):
        return True
    if is_sealed(prefix) and (is_write_protected(prefix) or _matches(prefix)):
        return False
    _retire(root, prefix)
    return True


def retire_if_purged(root: Root, prefix: Path, ready: Json) -> bool:
    """Retire the environment if it has lost files. Say whether it is retired."""
    if is_retired(prefix):
        return True
    if "witnesses" in ready:
        is_whole = not purges.has_lost_any(prefix, ready["witnesses"])
    elif not (ready and is_sealed(prefix)):
        return False
    elif is_whole := _matches(prefix):  # an earlier release built it, so it is checked in full once
        with suppress(OSError):
            witnesses = purges.choose_witnesses(prefix)
            records.write(prefix / "ready.json", {**ready, "witnesses": witnesses})
    if not is_whole:
        _retire(root, prefix)
    return not is_whole


def audit(root: Root, prefix: Path, job_id: str) -> bool:
    """Return True if the environment has changed, and retire every one that the change reached.

    Where it is write-protected, only a `chmod` allows a change. That is too rare to be worth a walk
    over a slow file server after every job, so there the comparison is given up after a moment.
    """
    deadline = time.monotonic() + (_LONGEST_AUDIT_S if is_write_protected(prefix) else math.inf)
    try:
        has_changed = is_sealed(prefix) and not _matches(prefix, deadline)
    except _OutOfTime:
        has_changed = False
    if has_changed:
        for record in root.environments.glob(f"*/{_SEAL}"):
            if not (is_retired(record.parent) or _matches(record.parent)):
                _retire(root, record.parent)
    (prefix / _UNAUDITED / job_id).unlink(missing_ok=True)
    return has_changed


def suspect_cache_marker(root: Root) -> Path:
    """Return the file that exists while uv's cache may hold a changed file."""
    return files.private_folder(root.uv_cache) / "suspect"


def _retire(root: Root, prefix: Path) -> None:
    suspect_cache_marker(root).touch(0o600)
    (prefix / _RETIRED).touch(0o600)


def _matches(prefix: Path, deadline: float = math.inf) -> bool:
    return records.read_cache(prefix / _SEAL).get("fingerprint") == _fingerprint(prefix, deadline)


def _fingerprint(prefix: Path, deadline: float = math.inf) -> str:
    """Hash the names, sizes and times. The ctime is left out, since every new link changes it."""
    lines: list[str] = []
    pending, start = [f"{prefix}/bin", f"{prefix}/lib"], len(str(prefix))
    with suppress(FileNotFoundError):  # a file that vanishes is a change, and the hash shows it
        while pending:
            if len(lines) > _ALWAYS_AUDITED_FILES and time.monotonic() > deadline:
                raise _OutOfTime
            for entry in os.scandir(pending.pop()):
                if not entry.is_dir(follow_symlinks=False):
                    info = entry.stat(follow_symlinks=False)
                    lines.append(f"{entry.path[start:]} {info.st_size} {info.st_mtime_ns}")
                elif entry.name != "__pycache__":
                    pending.append(entry.path)
        lines.append((prefix / "pyvenv.cfg").read_text())
    return files.digest_of(os.fsencode("\n".join(sorted(lines))))
