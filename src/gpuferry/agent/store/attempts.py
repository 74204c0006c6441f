"""A task's folder and those of its attempts. `jobs.py` shows the whole layout."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Sequence

from gpuferry.core.model import tree
from gpuferry.core.model.state import Outcome, Stall, Status
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import DISK_FULL
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import MACHINE_OOM_COUNTER, Process, process_tree
from gpuferry.core.system.records import Json

ATTEMPT_MARK = "FERRY_ATTEMPT_FOLDER"  # a variable that every process of an attempt inherits
_BALLAST_BYTES = 64 * 1024


class Task:
    """The folder of one task: its status, its sandbox and its attempts."""

    def __init__(self, job_folder: Path, role: str, index: int, project_path: str = "") -> None:
        self.role = role
        self.index = index
        self.path = job_folder / f"{role}-{index}"
        self.project_path = project_path
        self.sandbox = self.path / "work"
        self.work = self.sandbox / project_path  # the project's copy
        self.checkout_mark = self.path / "checked-out"
        self.environment_record = self.path / "environment.json"
        self.supervisor = FileLock(self.path / "supervisor")

    @property
    def shares_sandbox(self) -> bool:
        """Say whether the task works in the chief's copy, and has none of its own."""
        return self.sandbox.is_symlink()

    def folders_outward(self) -> list[Path]:
        """Return the project's copy and each folder above it that may hold the job's outputs."""
        depth = len(Path(self.project_path).parts)
        # A job stored with no `project_path` has the task's folder right above its copy.
        return [self.work, *list(self.work.parents)[: depth or 1]]

    def locate(self, path: str) -> Path:
        """Return where a path of the job's tree is, which may begin with `tree.PARENT`."""
        folder, rest = self._split(path)
        return folder / rest

    def make_place(self, path: str) -> Path:
        """Return `locate(path)`, after making its parent folders, none of which may be a link."""
        folder, rest = self._split(path)
        return tree.place_in(folder, rest) if rest else folder

    def path_of(self, file: Path) -> str | None:
        """Return the tree path of a file whose path has no links, or None outside the sandbox."""
        for steps, folder in enumerate(self.folders_outward()):
            with suppress(ValueError):
                return f"{tree.PARENT}/" * steps + str(file.relative_to(folder.resolve()))
        return None

    def _split(self, path: str) -> tuple[Path, str]:
        parts, steps = tree.check_path(path).split("/"), 0
        while parts[steps : steps + 1] == [tree.PARENT]:
            steps += 1
        folder = self.folders_outward()[: steps + 1][-1] if steps else self.work
        return folder, "/".join(parts[steps:])

    def status(self) -> Status:
        return Status.from_json(records.read(self.path / "state.json") or {})

    def has_status(self) -> bool:
        return (self.path / "state.json").exists()

    def write_status(self, status: Status) -> None:
        self.write_using_ballast(
            self.path / "state.json", status._asdict(), durable=not status.is_active
        )

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.path / "attempts" / str(number), number)

    def last_attempt(self) -> Attempt:
        return self.attempt(max(map(int, files.names_in(self.path / "attempts")), default=1))

    def has_gap_in_logs(self) -> bool:
        numbers = files.names_in(self.path / "attempts")
        return any(self.attempt(int(number)).gap_mark.exists() for number in numbers)

    def borrowed(self) -> Tree:
        """Return the files that were copied into the working copy from the chief's."""
        return tree.from_json((records.read(self.path / "borrowed.json") or {}).get("files", {}))

    def record_borrowed(self, borrowed: Tree) -> None:
        records.write(self.path / "borrowed.json", {"files": borrowed})

    def built(self) -> Tree:
        """Return the files that building the project's packages wrote in the working copy."""
        return tree.from_json((records.read(self.path / "built.json") or {}).get("files", {}))

    def record_built(self, built: Tree) -> None:
        records.write(self.path / "built.json", {"files": built})

    def lay_ballast(self) -> None:
        """Set space aside, so that a job that fills the disk can still be recorded as ended."""
        (self.path / "ballast").write_bytes(os.urandom(_BALLAST_BYTES))

    def drop_ballast(self) -> None:
        (self.path / "ballast").unlink(missing_ok=True)

    def disk_is_full(self) -> bool:
        """Say whether the disk is full, by trying a write: free space does not show a quota."""
        probe = self.path / "probe"
        try:
            probe.write_bytes(os.urandom(2 * _BALLAST_BYTES))
        except OSError as error:
            return error.errno in DISK_FULL
        finally:
            probe.unlink(missing_ok=True)
        return False

    def write_using_ballast(self, path: Path, record: Json, *, durable: bool = False) -> None:
        """Write a record. If the disk is full, delete the ballast and try again."""
        try:
            records.write(path, record, durable=durable)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.drop_ballast()
            records.write(path, record, durable=durable)


class Start(NamedTuple):
    """What the shim records as it starts an attempt."""

    keeper: Process  # the shim
    socket: str
    monotonic_s: float
    out_of_memory_kills: int  # as `oom_counter` stood then
    oom_counter: str = MACHINE_OOM_COUNTER


class Attempt:
    """The folder of one run of a task: its logs, and how it began and ended."""

    def __init__(self, path: Path, number: int) -> None:
        self.path = path
        self.number = number
        self.leader_record = path / "leader.json"
        self.interruption = path / "interrupted"
        self.verdict_record = path / "verdict.json"
        self.exit_record = path / "exit.json"
        self.stall_record = path / "stall.json"
        self.lull_record = path / "lull.json"  # of a distributed job's task, for its coordinator
        self.gap_mark = path / "gap"  # also made by the job's own Python
        self.cause_record = path / "cause.json"  # why a coordinator ended the attempt

    def begin(self, start: Start) -> bool:
        """Record the start. Only one caller gets True, so that no attempt runs twice."""
        return records.create(self.path / "start.json", start._asdict())

    def start(self) -> Start | None:
        record = records.read(self.path / "start.json")
        if record is None:
            return None
        return records.from_json(Start, record)._replace(
            keeper=records.from_row(Process, record["keeper"])
        )

    def leader(self) -> Process | None:
        record = records.read(self.leader_record)
        return records.from_row(Process, record["process"]) if record else None

    def exit_code(self) -> int | None:
        if record := records.read(self.exit_record):
            return int(record["exit_code"])
        names = [name for name in files.names_in(self.path) if name.startswith("exited-")]
        return int(names[0].partition("-")[2]) if names else None

    def record_exit(self, exit_code: int) -> None:
        try:
            records.write(self.exit_record, {"exit_code": exit_code}, durable=True)
        except OSError:  # put the status in an empty file's name, which needs no room
            (self.path / f"exited-{exit_code}").touch(0o600)

    def verdict(self) -> Outcome | None:
        record = records.read(self.verdict_record)
        return Outcome.from_json(record) if record else None

    def cause(self) -> Outcome | None:
        record = records.read(self.cause_record)
        return Outcome.from_json(record) if record else None

    def stall(self) -> Stall | None:
        record = records.read(self.stall_record) or {}
        return records.from_json(Stall, record) if "since" in record else None

    def record_verdict(self, verdict: Outcome) -> None:
        with suppress(OSError):
            files.private_folder(self.path)
            records.write(self.verdict_record, verdict._asdict())

    def mark_gap(self) -> None:
        """Record that a full disk may have lost lines of the logs. An empty file needs no room."""
        with suppress(OSError):
            self.gap_mark.touch(0o600)

    def has_succeeded(self) -> bool:
        return self.exit_code() == 0 and not self.verdict_record.exists()

    def processes(self, known: Sequence[Process] = ()) -> set[Process]:
        """Return the attempt's live processes, without the shim."""
        start, leader = self.start(), self.leader()
        shim = {start.keeper} if start else set()
        ancestors = [*shim, *known, *([leader] if leader else [])]
        found = process_tree(ancestors, f"{ATTEMPT_MARK}={self.path}")
        return found - shim - {Process.current()}

    def note(self, text: str) -> None:
        """Write a note for whoever follows the job. On a full disk, drop it and do not raise."""
        try:
            with open(files.private_folder(self.path) / "notes", "a", encoding="utf-8") as notes:
                notes.write(text + "\n")
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
