"""Defines a host's reports on a job, a sweep's trial, and a distributed job's task.

The client stores reports in its index and records, so a field is only ever added, with a default.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from gpuferry.core.model.state import ACTIVE_STATES, Stall, State, Status, label_of
from gpuferry.core.system import records
from gpuferry.core.system.records import Json


class TaskReport(NamedTuple):
    """One task of a distributed job, such as worker 1."""

    role: str
    index: int  # type: ignore[assignment]
    host: str
    state: State
    exit_code: int | None = None
    gpus: Sequence[Json] = ()
    id: str = ""  # NODE:TASK, the name by which the client asks for the task's outputs
    has_own_outputs: bool = False  # the task does not work in the chief's folder

    @classmethod
    def from_json(cls, record: Json) -> TaskReport:
        return records.from_json(cls, {**record, "state": State(record["state"])})


class TrialReport(NamedTuple):
    """One row in the table of a sweep's trials."""

    id: str
    state: State
    parameters: Mapping[str, str]
    metrics: Mapping[str, float | None]  # None for a value that is not finite
    exit_code: int | None = None
    gpus: Sequence[Json] = ()
    started: float | None = None
    ended: float | None = None
    reason: str | None = None
    hint: str | None = None
    hosts: Sequence[str] = ()
    allocation: str | None = None

    @property
    def label(self) -> str:
        return label_of(self.state, self.reason)

    @classmethod
    def from_json(cls, record: Json) -> TrialReport:
        return records.from_json(cls, {**record, "state": State(record["state"])})


class JobReport(NamedTuple):
    """All that the client knows of a job's progress. Every command shows jobs from this."""

    id: str
    state: State
    name: str | None = None
    target: str = ""
    command: Sequence[str] = ()
    submitted: float = 0
    parameters: Mapping[str, str] | None = None  # a trial's values
    project: str | None = None  # the project's path on the computer that sent the job
    commit: str | None = None
    dirty: bool | None = None  # the project had edits beyond that commit
    grace_s: float = 0
    shares: bool = False  # the job asked for a part of a GPU

    started: float | None = None
    ended: float | None = None
    attempt: int = 1
    exit_code: int | None = None
    reason: str | None = None  # what the job waits for, or why it ended
    hint: str | None = None
    stale: bool = False  # the job's machine is out of reach, so the state may be old

    hosts: Sequence[str] = ()
    gpus: Sequence[Json] = ()
    folder: str = ""  # the job's working copy
    python: str | None = None
    interpreter: str | None = None  # the path of the job's Python
    packages: Sequence[str] = ()
    conda_packages: Sequence[str] | None = None
    modules: Sequence[str] | None = None
    usage: Json | None = None  # a summary of its resource samples

    cut_short: Sequence[str] = ()  # the files that were open for writing when the job was killed
    wrote_elsewhere: Sequence[str] = ()  # paths outside its working copy
    log_gap: bool = False  # a full disk has lost lines of its log

    after: Sequence[str] = ()  # the jobs that must succeed before this one starts
    kept_attempts: Sequence[int] = ()  # earlier attempts whose overwritten files can be fetched
    notification: str | None = None  # "sent", or why not

    stalled_since: float | None = None
    stalled_task: str | None = None  # the task that probably holds up the others

    # From its scheduler:
    place: int | None = None  # in a host's queue
    login: str | None = None  # the machine with the job's folder, if that is not one of `hosts`
    allocation: str | None = None
    slurm_job: str | None = None
    expected_start: float | None = None

    # Only for a sweep:
    trials: Mapping[str, int] | None = None  # how many are in each state
    metric: str | None = None
    parts: Sequence[str] = ()  # on a pool, each host's sweep; the first stands for the whole
    own_numbers: Sequence[int] = ()  # the trials of this part

    # Only for a distributed job, or one of its nodes:
    tasks: Sequence[TaskReport] | None = None
    former_tasks: Sequence[TaskReport] | None = None  # replaced, but with outputs to fetch
    culprit: str | None = None  # the task that failed first
    nodes: Mapping[str, str] | None = None  # each node's host, by the node's id
    endpoint: Json | None = None  # where a node listens for the coordinator

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def stall(self) -> Stall | None:
        is_stalled = self.state == State.RUNNING and self.stalled_since
        return Stall(self.stalled_since or 0, self.stalled_task) if is_stalled else None

    @property
    def exit_status(self) -> int:
        return Status(self.state, self.exit_code).exit_status

    @classmethod
    def from_json(cls, record: Json) -> JobReport:
        tasks = {
            key: list(map(TaskReport.from_json, record[key]))
            for key in ("tasks", "former_tasks")
            if record.get(key)
        }
        return records.from_json(cls, {**record, **tasks, "state": State(record["state"])})
