"""Asks Slurm about all the user's jobs in one query, which every agent on the login node shares."""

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

from gpuferry.agent.schedulers.slurm import commands
from gpuferry.core.model.slurm import is_number
from gpuferry.core.system import files, records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import format_duration

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"),
)

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 2, 60
_LONGEST_WAIT_S = 8
_MOST_TASKS = 100_000  # far more than a sweep has, so such an array is not ferry's
_FIELDS = ("JobArrayID", "State", "StartTime", "exit_code", "Partition", "Reason", "WorkDir")
_NEVER = re.compile(r"Partition(TimeLimit|Config)|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin")
_WORDS = (
    ("None|Cleaning", "Slurm has not looked at it yet"),
    ("Resources", "it is next, and waits for resources to come free"),
    ("Priority", "jobs of higher priority are ahead of it"),
    ("BeginTime", "its earliest start has not come; after a requeue, Slurm makes a short pause"),
    ("DependencyNeverSatisfied", "a job that it depends on has failed, so it will never start"),
    ("Dependency", "it waits for another job"),
    ("JobHeldUser", "it is held; scontrol release lets it go"),
    ("JobHeldAdmin", "an administrator holds it"),
    ("JobHoldMaxRequeue|.*requeued.held", "Slurm failed to launch it, and holds it"),
    ("JobArrayTaskLimit", "as many of its sweep are running as may"),
    (".*Reserved for maintenance", "it would run into a maintenance; a shorter --time may fit"),
    ("ReqNodeNotAvail|NodeDown|Nodes required", "the nodes for it are down, drained or taken"),
    ("Reservation", "its reservation has not begun"),
    ("Licenses", "it waits for a licence"),
    ("Prolog", "its node is being set up"),
    ("Partition(Down|Inactive)", "its partition is not running jobs"),
    ("PartitionTimeLimit", "its time limit is longer than the partition allows"),
    ("PartitionNodeLimit", "the partition has too few nodes in service for it"),
    (
        "PartitionConfig|BadConstraints",
        "the partition lacks the nodes or the time that it asks for",
    ),
    (r"(QOS|Assoc)MaxWall", "its time limit is longer than your QOS or account allows"),
    (r"(QOS|Assoc)Max\w*Per(Job|Node)", "it asks for more than your QOS or account gives a job"),
    ("QOSMin", "it asks for less than the least that its QOS takes"),
    (r"(QOS|Assoc)Grp\w*Min", "the hours of your account or QOS are used up, or spoken for"),
    (r"(QOS|Assoc)Grp|Max\w*PerAccount", "your group is using all that it may at a time"),
    (r"(QOS|Assoc)", "your other jobs are using all that you may at a time"),
    ("InvalidAccount|AccountNotAllowed", "Slurm does not accept its account"),
    ("InvalidQOS", "Slurm does not accept its QOS"),
)


class Entry(NamedTuple):
    state: str
    folder: str  # the working folder, by which ferry recognises its own jobs
    exit_code: int | None = None
    reason: str = "None"
    start: float | None = None  # an estimate while the job is pending
    partition: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


class Snapshot(NamedTuple):
    asked: float
    entries: dict[str, Entry]  # by Slurm's job id


class Queue:
    """Polls `squeue` in the background, at growing intervals, so that callers need not wait."""

    def __init__(self, cache: Path, cluster: str | None) -> None:
        self._cluster = cluster
        self._path = cache / f"queue{f'-{cluster}' if cluster else ''}.json"
        self._began = time.time()
        self._tried = 0.0
        self._snapshot: Snapshot | None = None
        self._asking: threading.Thread | None = None
        self._lock = threading.Lock()
        self._sacct_entries: dict[str, Entry] = {}
        self._asked_of_sacct: set[str] = set()  # since the latest snapshot
        self.is_silent = False  # the last query failed, or is taking too long

    def look(self, patience_s: float) -> Snapshot | None:
        """Return the latest answer, after waiting up to `patience_s` for a query that is due."""
        with self._lock:
            now = time.time()
            interval_s = min(
                max((now - self._began) / 3, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S
            )
            if now - self._tried > interval_s and not (self._asking and self._asking.is_alive()):
                self._tried = now
                self._asking = threads.in_background(self._renew, interval_s)
            asking, left_s = self._asking, self._tried + patience_s - now
        if asking and patience_s:
            asking.join(max(left_s, 0))
            self.is_silent |= asking.is_alive()
        return self._snapshot

    def ask(self) -> Snapshot:
        """Ask Slurm now, ignoring any cached answer."""
        asked = time.time()
        options = ("--me", "--all", "--array", "--states=all")
        rows = commands.table("squeue", _FIELDS, *options, cluster=self._cluster)
        self._snapshot = Snapshot(
            asked, {id: _entry(*row[1:]) for row in rows for id in _ids(row[0])}
        )
        self._tried, self._asked_of_sacct = asked, set()
        with suppress(OSError):
            files.private_folder(self._path.parent)
            records.write(self._path, self._snapshot._asdict())
        return self._snapshot

    def sacct_entry(self, job_id: str, among: Callable[[], Sequence[str]]) -> Entry | None:
        """Ask `sacct` about a job that `squeue` has dropped, and prefetch the jobs in `among`."""
        if job_id.partition("_")[0] not in self._asked_of_sacct:
            ids = {each.partition("_")[0] for each in (job_id, *among())}
            self._sacct_entries = _ask_sacct(sorted(ids), self._cluster)
            self._asked_of_sacct = ids
        return self._sacct_entries.get(job_id)

    def _renew(self, interval_s: float) -> None:
        try:
            with self._turn():
                shared = records.read(self._path)
                if shared and 0 <= time.time() - shared["asked"] < interval_s:
                    rows, self._tried = shared["entries"], shared["asked"]
                    entries = {key: records.from_row(Entry, row) for key, row in rows.items()}
                    self._snapshot = Snapshot(shared["asked"], entries)
                    self._asked_of_sacct = set()
                else:
                    self.ask()
            self.is_silent = False
        except FerryError:
            self.is_silent = True

    def _turn(self) -> socket.socket:
        """Wait for this agent's turn to ask. The lock is an abstract socket, and needs no disk."""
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


def _ask_sacct(job_ids: Sequence[str], cluster: str | None) -> dict[str, Entry]:
    """Return what `sacct` knows of these jobs, which is nothing where accounting is off."""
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
    """Expand an id as Slurm lists it.

    Tasks of an array that ended without running stay together: `12_[3-9:2,15%4]`. Of a
    heterogeneous job, `12+0` and `12+1`, the first has the batch script and stands for all.
    """
    whole, is_part, part = listed.partition("+")
    if is_part:
        return [whole] if part == "0" else []
    array, _, tasks = listed.partition("_[")
    ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?(?::(\d{1,9}))?", tasks.partition("%")[0])
    ids = (
        f"{array}_{task}"
        for first, last, step in ranges
        for task in range(int(first), int(last or first) + 1, int(step or 1) or 1)
    )
    return list(islice(ids, _MOST_TASKS)) or [listed]


def _exit_code(status: str) -> int | None:
    """Read an exit status from `CODE:SIGNAL`, or from one number as `wait` gives it."""
    if is_number(status):
        raw = int(status) & 0xFFFF
        return 128 + os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
    code, _, signal = status.partition(":")
    if not (is_number(code) and is_number(signal)):
        return None
    return 128 + int(signal) if int(signal) else int(code)


def explain(reason: str) -> str:
    words = next((words for pattern, words in _WORDS if re.match(pattern, reason)), None)
    if words is None:
        return f"Slurm's reason is {reason}"
    return words if reason == "None" else f"{words} ({reason})"


def waiting(entry: Entry) -> str:
    text = explain(entry.reason)
    if is_hopeless(entry):
        return f"{text}; it will not start unless that changes"
    if entry.start and (left_s := entry.start - time.time()) > 0:
        rounded_s = max(round(left_s / 60), 1) * 60
        text += f"; Slurm expects to start it in about {format_duration(rounded_s)}"
    return text


def is_hopeless(entry: Entry) -> bool:
    """Say whether the job can never start.

    A job with several partitions never counts, since Slurm gives the reason for only one.
    """
    return (
        entry.state == "PENDING" and "," not in entry.partition and bool(_NEVER.match(entry.reason))
    )
