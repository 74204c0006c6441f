"""The ledger: the files in which a host's users publish their leases, reservations and queues.

It is advisory and on local disk. Each user writes in a folder of their own, so nobody can forge or
delete another's entry. An entry is `NAME.json` beside `NAME.lock`; both must belong to the folder's
owner. Readers trust nothing, since a folder may hold anything at all.

To take a GPU, publish the entry, read the ledger again, and withdraw on conflict. Of two rivals, at
least one sees the other.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import pwd
import stat
import struct
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence, Tuple, Union

from gpuferry.agent.queue import rule
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import (
    LeaseRecord,
    LedgerSnapshot,
    Request,
    Reservation,
    UserQueue,
)
from gpuferry.core.model.gpu import LEAST_SHARE_MIB
from gpuferry.core.system import records, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process, owner_of, this_boot
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_PREFIX = "gpuferry-ledger-"
_MAX_RECORDED_PROCESSES = 1000
_CLOCK_TICK_S = 0.03
_Entry = Union[LeaseRecord, Reservation, UserQueue]
_Dated = Tuple[int, _Entry]  # an entry with its ctime, which no user can set back

LEASE, RESERVATION, QUEUE = "lease", "reservation", "queue"
MAX_ENTRY_BYTES = 64 * 1024
HORIZON_S = 14 * 86400  # the latest end of a reservation; systemd sweeps /var/tmp after 30 days
MAX_COPIES = 10_000
SILENCE_S = 4  # a queue's dispatcher counts as stopped after this long without a heartbeat

# Locks that belong to an open file, so they pass to a forked child. Python 3.8 lacks the names.
F_OFD_GETLK, F_OFD_SETLK = 36, 37
FLOCK = struct.Struct("hhqqi4x")

_MAX_NAMES = 4000
_MAX_TEXT = 200
_MALFORMED = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class _OwnEntry:
    """An entry that this process wrote, and whose lock file it holds."""

    def __init__(self, folder: Path, name: str, body: Json) -> None:
        self.name = name
        self._record = folder / f"{name}.json"
        self._lock_path = folder / f"{name}.lock"
        self._body = {"gpus": [], "until": None, "boot": this_boot(), "processes": [], **body}
        # Lock the file before renaming it into place, so that no reader takes it for abandoned.
        temporary = tempfiles.name_for(self._lock_path)
        self.lock = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.fcntl(self.lock, F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        os.fchmod(self.lock, 0o644)
        os.rename(temporary, self._lock_path)
        try:
            self._write()
        except OSError:
            self.release()
            raise

    def exists(self) -> bool:
        return self._lock_path.exists()

    def beat(self) -> None:
        os.utime(self.lock)

    def release(self) -> None:
        self._record.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        os.close(self.lock)

    def _write(self, **changes: object) -> None:
        records.write(self._record, {**self._body, **changes}, mode=0o644)
        self.beat()  # also keeps the lock file from looking old to the sweeper of /var/tmp


class Lease(_OwnEntry):
    """A job's hold on GPUs, in force while its lock is held or a process that it records lives."""

    @property
    def gpus(self) -> list[str]:
        return list(self._body["gpus"])

    def record(self, processes: Iterable[Process]) -> None:
        oldest = sorted(processes, key=lambda process: process.start)[:_MAX_RECORDED_PROCESSES]
        self._write(processes=[[process.pid, process.start] for process in oldest])


class QueueEntry(_OwnEntry):
    """A user's published queue. It lapses without heartbeats, so a hung owner blocks nobody."""

    def publish(self, queue: UserQueue) -> None:
        """Write a row for each request, naming its GPUs by their positions in `among`."""
        requests = queue.requests
        among = sorted({uuid for request in requests for uuid in request.candidates})
        rows = [[r.job, r.ticket, list(map(among.index, r.candidates)), *r[3:7]] for r in requests]
        # The ignored names go beside the rows, since earlier releases reject a longer row.
        ignores = [request.ignored for request in requests]
        while len(json.dumps([among, rows, ignores])) > MAX_ENTRY_BYTES - 1024:
            kept = len(rows) // 2  # the earliest requests matter most to other users
            del rows[kept:], ignores[kept:]
        times = {"since": queue.since, "kept_since": queue.kept_since}
        self._write(**times, among=among, wants=rows, ignores=ignores)


class Ledger:
    def __init__(self, top: Path | None = None) -> None:
        self.top = top or Path(os.environ.get("FERRY_LEDGER") or "/var/tmp")

    def snapshot(self) -> LedgerSnapshot:
        dated = [entry for folder in self._folders() for entry in _read_folder(folder)]
        found = [entry for _, entry in sorted(dated, key=lambda pair: (pair[0], pair[1][0]))]
        return LedgerSnapshot(
            sorted((e for e in found if isinstance(e, LeaseRecord)), key=lambda entry: entry.name),
            [entry for entry in found if isinstance(entry, Reservation)],  # the oldest first
            sorted((e for e in found if isinstance(e, UserQueue)), key=lambda entry: entry.name),
        )

    def publish(self, request: Request, gpus: Sequence[str]) -> Lease:
        body = {"kind": LEASE, "job": request.job, "gpus": list(gpus), "from": time.time()}
        body.update(memory_mib=request.share_mib, ticket=request.ticket)
        return Lease(self._own_folder(), f"{request.job}-{os.urandom(4).hex()}", body)

    def try_lease(self, request: Request, gpu_states: Sequence[GpuState]) -> Lease | None:
        """Publish a lease, and withdraw it if a rival or a reservation is in the way."""
        lease = self.publish(request, [gpu.uuid for gpu in gpu_states])
        snapshot, uid, now = self.snapshot().without(lease.name), os.geteuid(), time.time()
        if all(
            rule.has_room(gpu, snapshot.leases, request.share_mib)
            and not rule.reservation_in_the_way(snapshot, gpu.uuid, uid, request.limit_s, now)
            for gpu in gpu_states
        ):
            return lease
        lease.release()
        return None

    def join_queue(self) -> QueueEntry:
        body = {"kind": QUEUE, "from": time.time(), "since": 0, "among": [], "wants": []}
        return QueueEntry(self._own_folder(), f"queue-{os.urandom(4).hex()}", body)

    def try_reserve(self, wanted: Reservation) -> bool:
        """Publish a reservation, and withdraw it if an older one overlaps it."""
        body: Json = {"kind": RESERVATION, "gpus": list(wanted.gpus), "note": wanted.note}
        body.update({"from": wanted.start, "until": wanted.end})
        entry = _OwnEntry(self._own_folder(), wanted.id, body)
        time.sleep(_CLOCK_TICK_S)  # so that a rival that is not seen below gets a later ctime
        reservations = self.snapshot().reservations
        overlapping = (r for r in reservations if r.overlaps(wanted.gpus, wanted.start, wanted.end))
        if next(overlapping, None) != wanted:
            entry.release()
            return False
        os.close(entry.lock)
        return True

    def unreserve(self, reservation_id: str) -> None:
        for folder in self._own_folders():
            for suffix in (".json", ".lock"):
                (folder / f"{reservation_id}{suffix}").unlink(missing_ok=True)

    def abandoned_files(self) -> Iterator[Path]:
        """Drop this user's lapsed entries, and yield leftover temporary and lone lock files."""
        self.snapshot()
        for folder in self._own_folders():
            yield from tempfiles.abandoned_in(folder)
            for lock in folder.glob("*.lock"):
                record = lock.with_suffix(".json")
                with suppress(OSError), open(lock, "rb") as file:
                    if not _is_locked(file.fileno()) and not os.path.lexists(record):
                        yield lock

    def _own_folders(self) -> list[Path]:
        return list(filter(_is_ours, self._folders()))

    def _folders(self) -> list[Path]:
        try:
            return [self.top / name for name in os.listdir(self.top) if name.startswith(_PREFIX)]
        except FileNotFoundError:
            return []

    def _own_folder(self) -> Path:
        if folder := next(filter(_is_ours, self._folders()), None):
            return folder
        folder = self.top / f"{_PREFIX}{os.geteuid()}-{os.urandom(6).hex()}"
        try:
            with suppress(FileExistsError):
                self.top.mkdir(parents=True)
                self.top.chmod(0o1777)
            folder.mkdir(0o700)
        except PermissionError as error:
            raise FerryError(
                f"cannot write to the GPU ledger in {self.top} on {host_name()}: {error.strerror}",
                "set FERRY_LEDGER there to a local folder that all its users can write to",
            ) from error
        folder.chmod(0o755)
        return folder


def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"user {uid}"


def _is_ours(folder: Path) -> bool:
    try:
        info = folder.lstat()
    except FileNotFoundError:
        return False
    is_folder = stat.S_ISDIR(info.st_mode)
    return is_folder and info.st_uid == os.geteuid() and info.st_mode & 0o777 == 0o755


def _read_folder(path: Path) -> list[_Dated]:
    found: list[_Dated] = []
    with suppress(OSError), _opened(path, os.O_DIRECTORY) as folder, os.scandir(folder) as listing:
        author = os.fstat(folder).st_uid
        # Go by the lock files. A listing can miss a record that is being replaced, but no lock file
        # is ever replaced.
        for name in [item.name for item in islice(listing, _MAX_NAMES)]:
            with suppress(*_MALFORMED, RecursionError):
                if name.endswith(".lock") and (dated := _read_entry(folder, name[:-5], author)):
                    found.append(dated)
    return found


def printable(text: object) -> str:
    """Sanitise another user's text, which must not steer a terminal or pass for ferry's."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text)[:_MAX_TEXT])


def _read_entry(folder: int, name: str, author: int) -> _Dated | None:
    """Return an entry if it is in force. Delete it if it has lapsed and is this user's."""
    # Check the lock first: once it is free, the record is final.
    with _open_authors_file(folder, f"{name}.lock", author) as lock:
        is_locked = _is_locked(lock)
        silence_s = abs(time.time() - os.fstat(lock).st_mtime)
    with _open_authors_file(folder, f"{name}.json", author) as file:
        written, record = os.fstat(file).st_ctime_ns, json.loads(os.read(file, MAX_ENTRY_BYTES))
    entry: _Entry | None
    if record["version"] != records.VERSION:
        entry = _from_later_release(name, author, record, is_locked)
        return (written, entry) if entry else None
    if record["until"] is not None:
        entry = _reservation(name, author, record)
    elif record["kind"] == QUEUE:
        if is_locked and silence_s > SILENCE_S:
            return None
        entry = _user_queue(name, author, record) if is_locked else None
    elif is_locked or _has_live_process(record, author):
        job, share_mib = printable(record.get("job", "")), _share_mib(record.get("memory_mib"))
        entry = LeaseRecord(name, author, _texts(record["gpus"]), job, share_mib)
    else:
        entry = None
    if not entry and author == os.geteuid() and record["kind"] in (LEASE, RESERVATION, QUEUE):
        for suffix in (".json", ".lock"):
            os.unlink(name + suffix, dir_fd=folder)
    return (written, entry) if entry else None


def _is_locked(descriptor: int) -> bool:
    probe = fcntl.fcntl(descriptor, F_OFD_GETLK, FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
    return bool(FLOCK.unpack(probe)[0] != fcntl.F_UNLCK)


def _reservation(name: str, author: int, record: Any) -> Reservation | None:
    start, end = _bounded(record["from"]), _bounded(record["until"])
    gpus, note = _texts(record["gpus"]), printable(record.get("note", ""))
    is_current = max(start, time.time()) < end < time.time() + 2 * HORIZON_S
    return Reservation(printable(name), author, gpus, start, end, note) if is_current else None


def _user_queue(name: str, author: int, record: Any) -> UserQueue:
    uuids = _texts(record["among"])
    requests, copies_left = [], MAX_COPIES
    ignores = record.get("ignores") or [[]] * len(record["wants"])
    for row, ignored in zip(record["wants"], ignores):
        job, ticket, indexes, number, share_mib, limit_s, copies = row
        candidates = list(dict.fromkeys(uuids[index] for index in indexes))
        copies = min(int(copies), copies_left)
        if 0 < int(number) <= len(candidates) and copies > 0:
            copies_left -= copies
            request = Request(
                printable(job), _bounded(ticket), candidates, int(number), _share_mib(share_mib)
            )
            request = request._replace(limit_s=_bounded_or_none(limit_s), copies=copies)
            requests.append(request._replace(ignored=tuple(_texts(ignored))))
    kept_since = _bounded_or_none(record.get("kept_since"))
    return UserQueue(name, author, _bounded(record["since"]), requests, kept_since)


def _from_later_release(name: str, author: int, record: Any, is_locked: bool) -> LeaseRecord | None:
    """Treat an entry of an unknown format as a lease on whatever GPUs it may mean."""
    if not isinstance(record.get("gpus"), list):
        return LeaseRecord(name, author, None) if is_locked else None
    if isinstance(until := record.get("until"), (int, float)):
        has_lapsed = until <= time.time()
    else:
        has_lapsed = record.get("boot", this_boot()) != this_boot()
    return None if has_lapsed else LeaseRecord(name, author, _texts(record["gpus"]))


def _texts(items: Any) -> list[str]:
    if not isinstance(items, list):
        raise TypeError
    return [printable(item) for item in items]


def _bounded(value: Any) -> float:
    """Clamp a time or a size to the range that a calendar can show."""
    if not math.isfinite(value):
        raise ValueError
    return float(min(max(value, 0), 2**36))


def _bounded_or_none(value: Any) -> float | None:
    return None if value is None else _bounded(value)


def _share_mib(value: Any) -> int | None:
    return None if value is None else max(int(_bounded(value)), LEAST_SHARE_MIB)


def _has_live_process(record: Any, author: int) -> bool:
    return record["boot"] == this_boot() and any(
        _is_running(int(pid), start, author) for pid, start in record["processes"]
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
def _open_authors_file(folder: int, name: str, author: int) -> Iterator[int]:
    """Open a regular file of the author's: no pipe, device, or hard link to another's entry."""
    with _opened(name, os.O_NONBLOCK | os.O_NOCTTY, folder) as descriptor:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode) or info.st_uid != author:
            raise ValueError(name)
        yield descriptor


@contextmanager
def _opened(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
