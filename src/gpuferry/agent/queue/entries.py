"""Reading one user's folder of the ledger. Anything at all can be in it.

An entry is `NAME.json` beside `NAME.lock`, and its author is the owner of both and of the folder.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import stat
import struct
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Iterator, Tuple, Union

from gpuferry.agent.queue.snapshot import Holding, Request, Reservation, UserQueue
from gpuferry.core.model.gpu import LEAST_SHARE_MIB
from gpuferry.core.system import records
from gpuferry.core.system.processes import Process, owner_of, this_boot

Entry = Union[Holding, Reservation, UserQueue]
Dated = Tuple[int, Entry]  # with when it was written, which no user can set back

LEASE, RESERVATION, QUEUE = "lease", "reservation", "queue"
MAX_ENTRY_BYTES = 64 * 1024
HORIZON_S = 14 * 86400  # for reservations: systemd deletes what lies in /var/tmp for 30 days
MAX_COPIES = 10_000
SILENCE_S = 4  # after which a waiter is taken to be stopped

# Locks that belong to an open file, so they pass to a forked child. Python 3.8 lacks the names.
F_OFD_GETLK, F_OFD_SETLK = 36, 37
FLOCK = struct.Struct("hhqqi4x")

_MAX_NAMES = 4000
_MAX_TEXT = 200
_NONSENSE = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def read_folder(path: Path) -> list[Dated]:
    found: list[Dated] = []
    with suppress(OSError), _opened(path, os.O_DIRECTORY) as folder, os.scandir(folder) as listing:
        author = os.fstat(folder).st_uid
        # Lock files are never replaced, so unlike records a listing cannot miss them.
        for name in [item.name for item in islice(listing, _MAX_NAMES)]:
            with suppress(*_NONSENSE, RecursionError):
                if name.endswith(".lock") and (dated := _read(folder, name[:-5], author)):
                    found.append(dated)
    return found


def printable(text: object) -> str:
    """Other people's words must not steer a terminal, nor pass for lines of ferry's."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text)[:_MAX_TEXT])


def _read(folder: int, name: str, author: int) -> Dated | None:
    # The lock first: once it is free, the record is final.
    with _own_file(folder, f"{name}.lock", author) as lock:
        probe = fcntl.fcntl(lock, F_OFD_GETLK, FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        is_locked = FLOCK.unpack(probe)[0] != fcntl.F_UNLCK
        silence_s = abs(time.time() - os.fstat(lock).st_mtime)
    with _own_file(folder, f"{name}.json", author) as file:
        written, record = os.fstat(file).st_ctime_ns, json.loads(os.read(file, MAX_ENTRY_BYTES))
    entry: Entry | None
    if record["version"] != records.VERSION:
        entry = _of_a_later_release(name, author, record, is_locked)
        return (written, entry) if entry else None
    if record["until"] is not None:
        entry = _reservation(name, author, record)
    elif record["kind"] == QUEUE:
        if is_locked and silence_s > SILENCE_S:
            return None
        entry = _waiter(name, author, record) if is_locked else None
    elif is_locked or _has_live_process(record, author):
        job, share_mib = printable(record.get("job", "")), _size(record.get("memory_mib"))
        entry = Holding(name, author, _uuids(record["gpus"]), job, share_mib)
    else:
        entry = None
    if not entry and author == os.geteuid() and record["kind"] in (LEASE, RESERVATION, QUEUE):
        for suffix in (".json", ".lock"):
            os.unlink(name + suffix, dir_fd=folder)
    return (written, entry) if entry else None


def _reservation(name: str, author: int, record: Any) -> Reservation | None:
    start, end = _moment(record["from"]), _moment(record["until"])
    gpus, note = _uuids(record["gpus"]), printable(record.get("note", ""))
    is_current = max(start, time.time()) < end < time.time() + 2 * HORIZON_S
    return Reservation(printable(name), author, gpus, start, end, note) if is_current else None


def _waiter(name: str, author: int, record: Any) -> UserQueue:
    uuids = _uuids(record["among"])
    wants, copies_left = [], MAX_COPIES
    for job, ticket, places, number, share_mib, limit_s, copies in record["wants"]:
        candidates = list(dict.fromkeys(uuids[place] for place in places))
        copies = min(int(copies), copies_left)
        if 0 < int(number) <= len(candidates) and copies > 0:
            copies_left -= copies
            want = Request(
                printable(job), _moment(ticket), candidates, int(number), _size(share_mib)
            )
            wants.append(want._replace(limit_s=_moment_if_any(limit_s), copies=copies))
    kept_since = _moment_if_any(record.get("kept_since"))
    return UserQueue(name, author, _moment(record["since"]), wants, kept_since)


def _of_a_later_release(name: str, author: int, record: Any, is_locked: bool) -> Holding | None:
    if not isinstance(record.get("gpus"), list):
        return Holding(name, author, None) if is_locked else None
    if isinstance(until := record.get("until"), (int, float)):
        has_lapsed = until <= time.time()
    else:
        has_lapsed = record.get("boot", this_boot()) != this_boot()
    return None if has_lapsed else Holding(name, author, _uuids(record["gpus"]))


def _uuids(items: Any) -> list[str]:
    if not isinstance(items, list):
        raise TypeError
    return [printable(item) for item in items]


def _moment(value: Any) -> float:
    """Kept within what a calendar can show."""
    if not math.isfinite(value):
        raise ValueError
    return float(min(max(value, 0), 2**36))


def _moment_if_any(value: Any) -> float | None:
    return None if value is None else _moment(value)


def _size(value: Any) -> int | None:
    return None if value is None else max(int(_moment(value)), LEAST_SHARE_MIB)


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
def _own_file(folder: int, name: str, author: int) -> Iterator[int]:
    """Not a pipe or a device, and not a hard link to someone else's entry."""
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
