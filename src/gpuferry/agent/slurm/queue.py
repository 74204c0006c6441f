"""What Slurm says of the user's jobs: one query for all of them, shared by every agent here."""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from gpuferry.agent import files, records
from gpuferry.agent.errors import FerryError
from gpuferry.agent.slurm import commands
from gpuferry.agent.slurm.model import is_number

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"),
)

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 2, 60
_LONGEST_WAIT_S = 8
_MOST_TASKS = 100_000  # far more than a sweep has, so such an array is not ferry's
_FIELDS = ("JobArrayID", "State", "StartTime", "exit_code", "Partition", "Reason", "WorkDir")


class Entry(NamedTuple):
    state: str
    folder: str  # its working folder, which is the tag by which a job of ours is known
    exit_code: int | None = None
    reason: str = "None"
    start: float | None = None  # while it waits, an estimate
    partition: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


class Snapshot(NamedTuple):
    asked: float
    entries: dict[str, Entry]  # by Slurm's job id


class Queue:
    """Asks ever more rarely for as long as it is in use, and never makes a follower wait."""

    def __init__(self, cache: Path, cluster: str | None) -> None:
        self._cluster = cluster
        self._path = cache / f"queue{f'-{cluster}' if cluster else ''}.json"
        self._began = time.time()
        self._tried = 0.0
        self._snapshot: Snapshot | None = None
        self._asking: threading.Thread | None = None
        self._lock = threading.Lock()
        self._accounts: dict[str, Entry] | None = None
        self._accounted: set[str] = set()
        self.is_silent = False  # the last query failed, or is taking too long

    def look(self, patience_s: float) -> Snapshot | None:
        """The latest answer, after waiting up to `patience_s` for a query that is due."""
        with self._lock:
            now = time.time()
            interval_s = min(
                max((now - self._began) / 3, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S
            )
            if now - self._tried > interval_s and not (self._asking and self._asking.is_alive()):
                self._tried = now
                self._asking = threading.Thread(target=self._renew, args=[interval_s], daemon=True)
                self._asking.start()
            asking, left_s = self._asking, self._tried + patience_s - now
        if asking and patience_s:
            asking.join(max(left_s, 0))
            self.is_silent |= asking.is_alive()
        return self._snapshot

    def ask(self) -> Snapshot:
        """Now, whatever was heard before."""
        asked = time.time()
        options = ("--me", "--all", "--array", "--states=all")
        rows = commands.table("squeue", _FIELDS, *options, cluster=self._cluster)
        self._snapshot = Snapshot(
            asked, {id: _entry(*row[1:]) for row in rows for id in _ids(row[0])}
        )
        self._tried, self._accounts = asked, None
        with suppress(OSError):
            files.private_folder(self._path.parent)
            records.write(self._path, self._snapshot._asdict())
        return self._snapshot

    def account_of(self, job_id: str, among: Callable[[], Sequence[str]]) -> Entry | None:
        """For a job that the controller has forgotten; `among` are others worth the same query."""
        if self._accounts is None or job_id.partition("_")[0] not in self._accounted:
            self._accounted = {each.partition("_")[0] for each in (job_id, *among())}
            self._accounts = _accounts(sorted(self._accounted), self._cluster)
        return self._accounts.get(job_id)

    def _renew(self, interval_s: float) -> None:
        try:
            with self._turn():
                shared = records.read(self._path)
                if shared and 0 <= time.time() - shared["asked"] < interval_s:
                    rows, self._tried = shared["entries"], shared["asked"]
                    entries = {key: records.from_row(Entry, row) for key, row in rows.items()}
                    self._snapshot = Snapshot(shared["asked"], entries)
                else:
                    self.ask()
            self.is_silent = False
        except FerryError:
            self.is_silent = True

    def _turn(self) -> socket.socket:
        """One agent asks, and the others wait for its answer. A bound name is a lock on no disk."""
        name = f"\0gpuferry-queue-{files.digest_of(os.fsencode(self._path))[:24]}"
        lock, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + _LONGEST_WAIT_S
        while time.monotonic() < deadline:
            with suppress(OSError):
                lock.bind(name)
                break
            time.sleep(0.05)
        return lock


def _entry(state: str, start: str, status: str, partition: str, reason: str, folder: str) -> Entry:
    moment = int(start) if is_number(start) else None
    return Entry(state, folder, _exit_code(status), reason, moment, partition)


def _accounts(job_ids: Sequence[str], cluster: str | None) -> dict[str, Entry]:
    """Nothing where accounting is off."""
    numbers = ",".join(job_ids)
    options = ("--noheader", "--parsable2", "--allocations", f"--jobs={numbers}")
    try:
        output = commands.run(
            "sacct", *options, "--format=JobID,State,ExitCode,WorkDir", cluster=cluster
        )
    except commands.Refused:
        return {}
    rows = (line.split("|", 3) for line in output.split("\n") if line.count("|") >= 3)
    return {
        job_id: Entry(state.partition(" ")[0], folder, _exit_code(code))  # "CANCELLED by 1000"
        for listed, state, code, folder in rows
        for job_id in _ids(listed)
    }


def _ids(listed: str) -> list[str]:
    """Tasks of an array that ended together without running stay together: `12_[3-9:2,15%4]`.

    Of a heterogeneous job, `12+0` and `12+1`, the first has the batch script and stands for all.
    """
    whole, is_part, part = listed.partition("+")
    if is_part:
        return [whole] * (part == "0")
    array, _, tasks = listed.partition("_[")
    ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?(?::(\d{1,9}))?", tasks.partition("%")[0])
    ids = (
        f"{array}_{task}"
        for first, last, step in ranges
        for task in range(int(first), int(last or first) + 1, int(step or 1) or 1)
    )
    return list(islice(ids, _MOST_TASKS)) or [listed]


def _exit_code(status: str) -> int | None:
    """From `CODE:SIGNAL`, or from one number as `wait` gives it."""
    if is_number(status):
        raw = int(status) & 0xFFFF
        return 128 + os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
    code, _, signal = status.partition(":")
    if not (is_number(code) and is_number(signal)):
        return None
    return 128 + int(signal) if int(signal) else int(code)
