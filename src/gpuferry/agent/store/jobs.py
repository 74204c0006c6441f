"""A job's folder: group, job, task, attempt. Each file in it has one writer.

jobs/GROUP/N/                     a lone job is number 0 of its own group
                                  a sweep is number 0, and its trials have no job.json of their own
    job.json  secrets.json        the agent that accepted it
    variables.json                the supervisor that parked it: those that it was submitted with
    request-*  fetched*  frozen/  any agent, a file each
    hold-*  release-*             likewise, when the job is to move to another host
    slurm/  batch.sh  slurm.log   under Slurm; see `slurm.booking`
    pods/                         on Kubernetes; see `kubernetes.ticket`
    spark.log  driver.json        on Spark
    worker-0/
        supervisor/               a claim
        state.json  environment.json  usage.json  writes.json
        work/                     the sandbox: the project's copy, at its path on the user's machine
        checked-out               empty; its time is when that copy was made
        attempts/1/
            notes  verdict.json   the supervisor: its words to the user; why it stopped the job
            interrupted           the last Ctrl-C that it delivered
            start.json  leader.json  exit.json    the keeper; on a full disk, exited-STATUS
            stdout  stderr  gap   the last if they lack what a full disk would not take

A distributed job is an ordinary one whose program is a coordinator. Each of its nodes is a job too,
GROUPnK, with a folder for each task beside its own. GROUPnK:worker-1 is that task as a job.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.plan import SCHEDULERS, Plan
from gpuferry.core.model.state import (
    CANCEL,
    INTERRUPT,
    KILL,
    REQUESTS,
    Outcome,
    State,
    Status,
)
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import DISK_FULL, FerryError, NewerFormat, NoSuchJob
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import Process, family
from gpuferry.core.system.records import Json

ATTEMPT_MARK = "FERRY_ATTEMPT_FOLDER"  # a variable that every process of an attempt inherits

# What a job can require:
UNDERSTOOD = {*SCHEDULERS, "sweep", "gpu-memory", "distributed", "sandbox"}
_SIGNALS = {INTERRUPT: signal.SIGINT, CANCEL: signal.SIGTERM, KILL: signal.SIGKILL}
_JOB_ID = re.compile(r"([a-z0-9]+)(?:\.([0-9]+)|:([a-z]+)-([0-9]+))?")
_BALLAST_BYTES = 64 * 1024


class Job:
    def __init__(self, root: Root, job_id: str, sweep: Job | None = None) -> None:
        """`sweep` spares a trial from reading it again."""
        self.root = root
        self.id = job_id
        self.path = _folder_of(root, job_id)
        self.number = int(self.path.name)
        self.logs_receipt = self.path / "fetched-logs"  # a client has had its logs to their end
        self.sweep: Job | None = None  # of which this is a trial
        self._trials: dict[int, Job] = {}
        self._inbox = self.path  # for requests
        if self.number:
            self.sweep = sweep or Job(root, self.path.parent.name)
            if not (self.sweep.plan.sweep and self.number <= len(self.sweep.plan.sweep.rows)):
                raise self._missing()
            self.accepted_by: Process = self.sweep.accepted_by
            first = self.sweep.task
            self.task: Task = Task(self.path, first.role, first.index, first.project_path)
            return
        record = records.read(self.path / "job.json")
        if record is None:
            raise self._missing()
        # A later release names here what it takes to revive, declare or clean this job.
        if not UNDERSTOOD.issuperset(record["requires"]):
            raise NewerFormat(f"job {job_id}")
        self._record = record
        self.accepted_by = records.from_row(Process, record["accepted_by"])
        # Unless the id names a task, the first one's state is the job's.
        role, index = job_id.partition(":")[2].split("-") if self.is_task else record["tasks"][0]
        self.task = Task(self.path, role, int(index), record["plan"].get("project_path", ""))
        if self.is_task:
            self._inbox = self.task.path

    @classmethod
    def open(cls, root: Root, job_id: str) -> Job:
        return cls(root, job_id)

    @property
    def is_task(self) -> bool:
        return ":" in self.id

    @cached_property
    def plan(self) -> Plan:
        if self.sweep is None:
            return Plan.from_json(self._record["plan"])
        return self.sweep.plan.trial(self.number)

    def trial(self, number: int) -> Job:
        if number not in self._trials:
            self._trials[number] = Job(self.root, f"{self.id}.{number}", self)
        return self._trials[number]

    def trial_numbers(self) -> range:
        return range(1, len(self.plan.sweep.rows if self.plan.sweep else ()) + 1)

    def trials(self) -> list[Job]:
        return list(map(self.trial, self.trial_numbers()))

    def trials_with_folders(self) -> list[Job]:
        names = files.names_in(self.path.parent) if self.plan.sweep else ()
        return [self.trial(n) for n in sorted(map(int, filter(str.isdigit, names))) if n]

    def exists(self) -> bool:
        return ((self.sweep or self).path / "job.json").exists()

    def require(self) -> None:
        """Whatever was read from its folder before this returns was not half cleaned."""
        if not self.exists():
            raise self._missing()

    def _missing(self) -> NoSuchJob:
        return NoSuchJob(f"{host_name()} has no job {self.id}; it may have been cleaned")

    def is_waiting_trial(self) -> bool:
        """Such a one is only a row of its sweep's plan."""
        return bool(self.sweep and not self.task.has_status())

    def status(self) -> Status:
        if not (self.sweep and self.is_waiting_trial()):
            return self.task.status()
        whole = self.sweep.status()
        if (
            whole.state in (State.FAILED, State.LOST) and not whole.trials
        ):  # as it was being prepared
            return Status(whole.state, reason=whole.reason, hint=whole.hint)
        if self.firmest_request() or not whole.is_active:
            state, exit_code, reason, *_ = self.cancelled_while_waiting()
            return Status(state, exit_code, reason=reason)
        return Status(State.QUEUED)

    @classmethod
    def create(cls, root: Root, plan: Plan, secrets: dict[str, str]) -> Job:
        """Make the job's folder, unless an earlier try whose reply was lost did."""
        path = _folder_of(root, plan.id)
        if (root.cleaned / plan.id).exists():
            raise FerryError(f"job {plan.id} has ended already, and has been cleaned")
        draft = files.private_folder(records.temporary_name(path))
        try:
            record = {
                "plan": records.to_json(plan),
                "tasks": [["node" if plan.is_node else "worker", 0]],
                "requires": plan.requires,
                "accepted_by": Process.current(),
            }
            records.write(draft / "job.json", record)
            if secrets:
                records.write(draft / "secrets.json", {"values": secrets})
            os.rename(draft, path)
        except OSError as error:
            files.remove(draft)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        return cls(root, plan.id)

    @classmethod
    def each(
        cls, root: Root, after: str = "", on_newer: Callable[[str], None] = lambda _: None
    ) -> Iterator[Job]:
        """The jobs and sweeps by id, read one at a time. A later release's go to `on_newer`."""
        for group in sorted(name for name in files.names_in(root.jobs) if name > after):
            try:
                yield cls(root, group)
            except NewerFormat:
                on_newer(group)
            except NoSuchJob:
                continue

    def discard(self) -> None:
        """Undo `create`."""
        (self.path / "job.json").unlink()
        files.remove(self.path.parent)

    def take_back(self) -> bool:
        """`discard`, unless a runner has come. One that comes later sees that it is gone."""
        record, aside = self.path / "job.json", records.temporary_name(self.path / "job.json")
        record.rename(aside)
        if self.task.supervisor.generation():
            aside.rename(record)
            return False
        files.remove(self.path.parent)
        return True

    @classmethod
    def forbid(cls, root: Root, job_id: str) -> bool:
        """Take the job's place, so that no `create` can succeed. Return False if one has."""
        path = _folder_of(root, job_id)
        draft = files.private_folder(records.temporary_name(path))
        try:
            (draft / "forbidden").touch(0o600)
            os.rename(draft, path)
        except OSError as error:
            files.remove(draft)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        return (path / "forbidden").exists()

    def hold(self, move: str) -> None:
        """Keep a waiting job from starting until `release`, whatever becomes of this process."""
        (self.path / f"hold-{move}").touch(0o600)
        files.sync(self.path)

    def release(self, move: str) -> None:
        """End a hold. This is a file of its own, so it also undoes a `hold` that arrives late."""
        (self.path / f"release-{move}").touch(0o600)

    def holds(self) -> list[str]:
        """Return the moves to another host that keep the job from starting."""
        names = files.names_in(self.path)
        moves = (name.partition("-")[2] for name in names if name.startswith("hold-"))
        return [move for move in moves if f"release-{move}" not in names]

    def wake_runner(self) -> None:
        """So that it sees a request at once."""
        if runner := self.task.supervisor.last_holder():
            runner.signal(signal.SIGUSR1)

    def secrets(self) -> dict[str, str]:
        record = records.read((self.sweep or self).path / "secrets.json")
        return record["values"] if record else {}

    def keep_secrets(self, secrets: dict[str, str]) -> None:
        records.write(self.path / "secrets.json", {"values": secrets})

    def keep_variables(self) -> None:
        """For whichever process takes the job up after this one."""
        if self.sweep is None:
            secrets = self.secrets()
            values = {name: value for name, value in os.environ.items() if name not in secrets}
            records.write(self.path / "variables.json", {"values": values})

    def restore_variables(self) -> None:
        if record := records.read((self.sweep or self).path / "variables.json"):
            os.environ.clear()
            os.environ.update(record["values"])

    def redact(self, text: str) -> str:
        for value in sorted(self.secrets().values(), key=len, reverse=True):
            if len(value) >= 4:  # shorter ones would blank out ordinary words and numbers
                text = text.replace(value, "***")
        return text

    def request(self, what: str) -> None:
        """An empty file, so that it works from any host, and on a full disk."""
        assert what in REQUESTS
        if what == INTERRUPT:  # each running trial takes its own; the sweep's stays, for the rest
            for trial in self.trials_with_folders():
                if not trial.is_waiting_trial() and trial.status().is_active:
                    trial.request(INTERRUPT)
        (files.private_folder(self._inbox) / f"request-{what}").touch(0o600)

    def forget_requests(self) -> None:
        for what in REQUESTS:
            (self._inbox / f"request-{what}").unlink(missing_ok=True)

    def firmest_request(self) -> str | None:
        # Unlike a failed lookup, NFS checks a listing anew.
        names = files.names_in(self._inbox)
        of_sweep = self.sweep and self.sweep.firmest_request()
        if of_sweep and (of_sweep != INTERRUPT or not self.task.last_attempt().start()):
            names.append(f"request-{of_sweep}")
        return next((what for what in reversed(REQUESTS) if f"request-{what}" in names), None)

    def requested_at(self, what: str) -> float:
        for job in filter(None, (self, self.sweep)):
            with suppress(FileNotFoundError):
                return (job.path / f"request-{what}").stat().st_mtime
        return time.time()

    def take_interrupt(self, attempt: Attempt) -> None:
        """Mark the request as delivered, so that it is delivered once and another can follow."""
        os.replace(self._inbox / f"request-{INTERRUPT}", attempt.interruption)

    def lost(self, reason: str) -> Outcome:
        return Outcome(
            State.LOST, None, reason, f"ferry resume {self.id} goes on from its checkpoints"
        )

    def cancelled_while_waiting(self) -> Outcome:
        exit_code = 128 + _SIGNALS[self.firmest_request() or CANCEL]
        again = " again" if self.task.status().started else ""
        return Outcome(State.CANCELLED, exit_code, f"it was cancelled before it started{again}")

    def status_after(self, outcome: Outcome) -> Status:
        state, exit_code, reason, hint, *_ = outcome
        return self.task.status()._replace(
            state=state, exit_code=exit_code, ended=time.time(), reason=reason, hint=hint
        )

    def record_end(self, outcome: Outcome) -> None:
        for private in () if self.is_task else ("secrets.json", "variables.json"):
            (self.path / private).unlink(missing_ok=True)
        self.task.write_status(self.status_after(outcome))
        self.task.drop_ballast()


class Task:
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
        """Return the project's copy and each folder above it in which the job's files count."""
        depth = len(Path(self.project_path).parts)
        # A job stored with no `project_path` has the task's folder right above its copy.
        return [self.work, *list(self.work.parents)[: depth or 1]]

    def locate(self, path: str) -> Path:
        """Return where a path of the job's tree is, which may begin with `tree.PARENT`."""
        folder, rest = self._split(path)
        return folder / rest

    def make_place(self, path: str) -> Path:
        """Return the same as `locate`, after making its parents, none of which may be a link."""
        folder, rest = self._split(path)
        return tree.place_in(folder, rest) if rest else folder

    def path_of(self, file: Path) -> str | None:
        """Undo `locate` for a path without links. Return None for one outside the sandbox."""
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
        self.write_surely(self.path / "state.json", status._asdict(), durable=not status.is_active)

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.path / "attempts" / str(number), number)

    def last_attempt(self) -> Attempt:
        return self.attempt(max(map(int, files.names_in(self.path / "attempts")), default=1))

    def has_gap_in_logs(self) -> bool:
        numbers = files.names_in(self.path / "attempts")
        return any(self.attempt(int(number)).gap_mark.exists() for number in numbers)

    def borrowed(self) -> Tree:
        """What was copied into its working copy from the chief's."""
        return tree.from_json((records.read(self.path / "borrowed.json") or {}).get("files", {}))

    def record_borrowed(self, borrowed: Tree) -> None:
        records.write(self.path / "borrowed.json", {"files": borrowed})

    def lay_ballast(self) -> None:
        """Set space aside, so that a job that fills the disk can still be recorded as ended."""
        (self.path / "ballast").write_bytes(os.urandom(_BALLAST_BYTES))

    def drop_ballast(self) -> None:
        (self.path / "ballast").unlink(missing_ok=True)

    def disk_is_full(self) -> bool:
        """Found by trying, since a quota does not show in the free space."""
        probe = self.path / "probe"
        try:
            probe.write_bytes(os.urandom(2 * _BALLAST_BYTES))
        except OSError as error:
            return error.errno in DISK_FULL
        finally:
            probe.unlink(missing_ok=True)
        return False

    def write_surely(self, path: Path, record: Json, *, durable: bool = False) -> None:
        """Write a record, at the cost of the ballast if the disk is full."""
        try:
            records.write(path, record, durable=durable)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.drop_ballast()
            records.write(path, record, durable=durable)


class Start(NamedTuple):
    keeper: Process
    socket: str
    monotonic_s: float
    out_of_memory_kills: int


class Attempt:
    def __init__(self, path: Path, number: int) -> None:
        self.path = path
        self.number = number
        self.leader_record = path / "leader.json"
        self.interruption = path / "interrupted"
        self.verdict_record = path / "verdict.json"
        self.exit_record = path / "exit.json"
        self.gap_mark = path / "gap"  # also made by the job's own Python
        self.cause_record = path / "cause.json"  # a coordinator's word on why it ended

    def begin(self, start: Start) -> bool:
        """True for one caller only, so that no attempt runs twice."""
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
        except OSError:  # in a name, which needs no room
            (self.path / f"exited-{exit_code}").touch(0o600)

    def verdict(self) -> Outcome | None:
        record = records.read(self.verdict_record)
        return Outcome.from_json(record) if record else None

    def cause(self) -> Outcome | None:
        record = records.read(self.cause_record)
        return Outcome.from_json(record) if record else None

    def record_verdict(self, verdict: Outcome) -> None:
        with suppress(OSError):
            files.private_folder(self.path)
            records.write(self.verdict_record, verdict._asdict())

    def has_succeeded(self) -> bool:
        return self.exit_code() == 0 and not self.verdict_record.exists()

    def processes(self, known: Sequence[Process] = ()) -> set[Process]:
        """The job's live processes, without the keeper."""
        start, leader = self.start(), self.leader()
        keeper = {start.keeper} if start else set()
        ancestors = [*keeper, *known, *([leader] if leader else [])]
        found = family(ancestors, f"{ATTEMPT_MARK}={self.path}")
        return found - keeper - {Process.current()}

    def note(self, text: str) -> None:
        """Tell whoever follows the job. Losing a note to a full disk must not hurt the job."""
        try:
            with open(files.private_folder(self.path) / "notes", "a", encoding="utf-8") as notes:
                notes.write(text + "\n")
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise


def _folder_of(root: Root, job_id: str) -> Path:
    match = _JOB_ID.fullmatch(job_id)
    if not match:
        raise NoSuchJob(f"{job_id!r} is not a job id")
    return root.jobs / match[1] / (match[2] or "0")
