"""The leases that a host's users share: advisory, on local disk, and never trusted.

Each user writes in a folder of their own, so nobody can forge or delete another's entry, and the
author of an entry is the owner of its file. An entry is `NAME.json` beside `NAME.lock`. It is in
force while its author holds a write lock on the latter, or a process that it records lives; or,
if it has an end, throughout its time window.
"""

from __future__ import annotations

import fcntl
import json
import os
import pwd
import stat
import struct
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from gpuferry.agent import records
from gpuferry.agent.errors import FerryError
from gpuferry.agent.naming import host_name
from gpuferry.agent.processes import Process, owner_of, this_boot

_PREFIX = "gpuferry-ledger-"
_MAX_ENTRY_BYTES = 64 * 1024
_MAX_RECORDED_PROCESSES = 1000

# Locks that belong to an open file, so they pass to a forked child. Python 3.8 lacks the names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")


class Holding(NamedTuple):
    """What an entry in force occupies."""

    name: str
    user: str
    gpus: Sequence[str] | None  # None: an entry from a later release, which may mean any

    def covers(self, uuid: str) -> bool:
        return self.gpus is None or uuid in self.gpus


class Lease:
    """An entry of our own."""

    def __init__(self, folder: Path, job_id: str, gpus: Sequence[str], ticket: float) -> None:
        self.name = f"{job_id}-{os.urandom(4).hex()}"
        self._record = folder / f"{self.name}.json"
        self._lock_path = folder / f"{self.name}.lock"
        self._body = {
            "kind": "lease",
            "job": job_id,
            "gpus": list(gpus),
            "memory_mib": None,  # the whole GPU
            "ticket": ticket,
            "from": time.time(),
            "until": None,
            "boot": this_boot(),
        }
        # Locked before it gets its name, so that no reader takes it for abandoned.
        draft = records.temporary_name(self._lock_path)
        self._lock = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.fcntl(self._lock, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        os.fchmod(self._lock, 0o644)
        os.rename(draft, self._lock_path)
        self.record([])

    def record(self, processes: Iterable[Process]) -> None:
        """Keep the lease in force for as long as any of these lives, lock or no lock."""
        oldest = sorted(processes, key=lambda process: process.start)[:_MAX_RECORDED_PROCESSES]
        listed = [[process.pid, process.start] for process in oldest]
        records.write(self._record, {**self._body, "processes": listed}, mode=0o644)
        os.utime(self._lock)  # /var/tmp is swept of files that look old

    def release(self) -> None:
        self._record.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        os.close(self._lock)


class Ledger:
    def __init__(self, top: Path | None = None) -> None:
        self.top = top or Path(os.environ.get("FERRY_LEDGER") or "/var/tmp")

    def holdings(self) -> list[Holding]:
        return [holding for folder in self._folders() for holding in _holdings_in(folder)]

    def publish(self, job_id: str, gpus: Sequence[str], ticket: float) -> Lease:
        try:
            return Lease(self._own_folder(), job_id, gpus, ticket)
        except PermissionError as error:
            raise FerryError(
                f"cannot record a GPU lease in {self.top} on {host_name()}: {error.strerror}",
                "set FERRY_LEDGER there to a local folder that all its users can write to",
            ) from error

    def try_lease(self, job_id: str, gpus: Sequence[str], ticket: float) -> Lease | None:
        """Publish, look again, and withdraw on conflict: of two rivals, one sees the other."""
        lease = self.publish(job_id, gpus, ticket)
        for holding in self.holdings():
            if holding.name != lease.name and any(map(holding.covers, gpus)):
                lease.release()
                return None
        return lease

    def _folders(self) -> list[Path]:
        try:
            return [self.top / name for name in os.listdir(self.top) if name.startswith(_PREFIX)]
        except FileNotFoundError:
            return []

    def _own_folder(self) -> Path:
        for folder in self._folders():
            with suppress(FileNotFoundError):
                info = folder.lstat()
                if (info.st_uid, info.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o755):
                    return folder
        with suppress(FileExistsError):
            self.top.mkdir(parents=True)
            self.top.chmod(0o1777)
        folder = self.top / f"{_PREFIX}{os.geteuid()}-{os.urandom(6).hex()}"
        folder.mkdir(0o700)
        folder.chmod(0o755)
        return folder


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _holdings_in(folder: Path) -> Iterator[Holding]:
    try:
        # Lock files are never replaced, so unlike records a listing cannot miss them.
        names = [name[: -len(".lock")] for name in os.listdir(folder) if name.endswith(".lock")]
    except OSError:
        return
    for name in names:
        # Anything at all can be in another user's folder. What makes no sense is passed over.
        with suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            if holding := _read_holding(folder, name):
                yield holding


def _read_holding(folder: Path, name: str) -> Holding | None:
    # The lock first: once it is free, the record is final.
    with _regular_file(folder / f"{name}.lock") as lock:
        probe = fcntl.fcntl(lock, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        locked = _FLOCK.unpack(probe)[0] != fcntl.F_UNLCK
    with _regular_file(folder / f"{name}.json") as record:
        author = os.fstat(record).st_uid
        entry = json.loads(os.read(record, _MAX_ENTRY_BYTES))
    is_known = entry["version"] == records.VERSION
    if not is_known and not isinstance(entry.get("gpus"), list):
        return Holding(name, user_name(author), None) if locked else None
    holding = Holding(name, user_name(author), list(entry["gpus"]))
    if not is_known:
        return None if _has_plainly_lapsed(entry) else holding
    if entry["until"] is not None:
        return holding if entry["from"] <= time.time() < entry["until"] else None
    if locked or _has_live_process(entry, author):
        return holding
    if author == os.geteuid() and entry["kind"] == "lease":
        (folder / f"{name}.json").unlink()
        (folder / f"{name}.lock").unlink()
    return None


def _has_plainly_lapsed(entry: Any) -> bool:
    if isinstance(until := entry.get("until"), (int, float)):
        return until <= time.time()
    return bool(entry.get("boot", this_boot()) != this_boot())


def _has_live_process(entry: Any, author: int) -> bool:
    return entry["boot"] == this_boot() and any(
        _is_running(int(pid), start, author) for pid, start in entry["processes"]
    )


def _is_running(pid: int, start: int, author: int) -> bool:
    if process := Process.find(pid):
        return process.start == start and owner_of(pid) == author
    if pid <= 1 or owner_of(pid) is not None:
        return False
    try:
        os.kill(pid, 0)
    except PermissionError:  # it exists, and /proc is mounted with hidepid
        return True
    except ProcessLookupError:
        pass
    return False


@contextmanager
def _regular_file(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError(f"{path} is not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)
