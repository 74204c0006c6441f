"""A job's folder: group, job, task, attempt. Each file in it has one writer.

jobs/GROUP/N/                     a lone job is number 0 of its own group
                                  a sweep is number 0, and its trials have no job.json of their own
    job.json  secrets.json        by the agent that accepted the job
    variables.json                by the supervisor that parked the job: its variables at submission
    fetched*  frozen/             by any agent, each in a file of its own
    request-*  hold-*  release-*  likewise; see `stop_requests.py` and `holds.py`
    turn.json  called-off.json  awaited    see `pipeline_records.py`
    notified.json  standings/     see `notifying.py` and `run/early_stopping.py`
    attempt-N/                    see `earlier_attempts.py`
    slurm/  batch.sh  slurm.log   under Slurm; see `slurm/submission.py`
    pods/                         on Kubernetes; see `kubernetes/folder.py`
    spark.log  driver.json        on Spark
    worker-0/
        supervisor/               a FileLock
        state.json  environment.json  usage.json  writes.json
        work/                     the sandbox: the project's copy, at its path on the user's machine
        checked-out               empty; its time is when that copy was made
        attempts/1/
            notes  verdict.json   by the supervisor: its notes to the user; why it stopped the job
            interrupted           the last Ctrl-C that the supervisor delivered
            start.json  leader.json  exit.json    by the shim; on a full disk, exited-STATUS
            stdout  stderr  gap   the logs; `gap` exists if they may have lost lines to a full disk

A distributed job is an ordinary one whose program is a coordinator. Each of its nodes is a job too,
GROUPnK, with a folder for each task beside its own. GROUPnK:worker-1 is that task as a job.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Callable, Iterator, Sequence

from gpuferry.agent.store.attempts import Task
from gpuferry.agent.store.holds import Holds
from gpuferry.agent.store.pipeline_records import PipelineRecords
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.secrets import Secrets
from gpuferry.agent.store.stop_requests import StopRequests, SweepStopRequests, TrialStopRequests
from gpuferry.core.model.plan import NOTIFY_URL, SCHEDULERS, Plan
from gpuferry.core.model.state import CANCEL, INTERRUPT, KILL, Outcome, State, Status
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import FerryError, NewerFormat, NoSuchJob
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

# The features that this release understands in a job's `requires`.
UNDERSTOOD = {
    *(*SCHEDULERS, "sweep", "gpu-memory", "distributed", "sandbox", "container"),
    *("pipeline", "resume-arg", "sweep-part"),
}
_SIGNALS = {INTERRUPT: signal.SIGINT, CANCEL: signal.SIGTERM, KILL: signal.SIGKILL}
_JOB_ID = re.compile(r"([a-z0-9]+)(?:\.([0-9]+))?(?::([a-z]+)-([0-9]+))?")


REMOVED = "removed"  # in a group's folder, while that is being deleted


class Job:
    """A folder with a plan: a single job, a distributed job, or one node of that.

    `open` returns a subclass for the ids that name a sweep, a trial or a node's task.
    """

    sweep: Job | None = None  # the job's sweep, if the job is a trial

    def __init__(self, root: Root, job_id: str, record: Json, role: str, index: int) -> None:
        self.root = root
        self.id = job_id
        self.path = _folder_of(root, job_id)
        self.number = int(self.path.name)
        self.logs_receipt = self.path / "fetched-logs"  # exists once a client has read all logs
        self.variables_file = self.path / "variables.json"
        self.accepted_by = records.from_row(Process, record["accepted_by"])
        self.task = Task(self.path, role, index, record["plan"].get("project_path", ""))
        self._record = record
        self.stop_requests = StopRequests(self.path)
        self.holds = Holds(self.path)
        self.secrets = Secrets(self.path)
        self.pipeline = PipelineRecords(self.path)

    @staticmethod
    def open(root: Root, job_id: str) -> Job:
        """Return the job, sweep, trial or task with this id."""
        path = _folder_of(root, job_id)
        if (number := int(path.name)) and ":" not in job_id:
            return Job.open(root, path.parent.name).trial(number)
        path = path.with_name("0")
        record = records.read(path / "job.json")
        if record is None and (work := surviving_files(path.parent)):
            raise NoSuchJob(
                f"a purge on {host_name()} has deleted the record of job {job_id}",
                f"copy the files that are left from {work} there",
            )
        if record is None:
            raise _missing(job_id)
        # `requires` names what a release must understand to revive, declare or clean the job.
        if not UNDERSTOOD.issuperset(record["requires"]):
            raise NewerFormat(f"job {job_id}")
        if task := job_id.partition(":")[2]:
            role, index = task.split("-")
            return NodeTask(root, job_id, record, role, int(index))
        kind = Sweep if record["plan"].get("sweep") else Job
        return kind(root, job_id, record, *record["tasks"][0])

    @cached_property
    def plan(self) -> Plan:
        plan = Plan.from_json(self._record["plan"])
        if plan.cargo.awaited_job and (inherited := self.pipeline.inherited()):
            return plan._replace(cargo=plan.cargo._replace(inherited=inherited))
        return plan

    def reload_plan(self) -> None:
        """Forget the cached plan, which changes once the job inherits from an earlier step."""
        for job in filter(None, (self.sweep, self)):
            vars(job).pop("plan", None)

    def status(self) -> Status:
        return self.task.status()

    def trial(self, number: int) -> Job:
        raise _missing(f"{self.id}.{number}")

    def trial_numbers(self) -> Sequence[int]:
        return ()

    def trials(self) -> list[Job]:
        return list(map(self.trial, self.trial_numbers()))

    def trials_with_folders(self) -> list[Job]:
        return []

    def is_waiting_trial(self) -> bool:
        """Say whether this is a trial that has no folder yet, only a row in its sweep's plan."""
        return False

    def exists(self) -> bool:
        return ((self.sweep or self).path / "job.json").exists()

    def require(self) -> None:
        """Raise if the job is gone, in which case what was just read of it may be incomplete."""
        if not self.exists():
            raise _missing(self.id)

    @classmethod
    def create(
        cls, root: Root, plan: Plan, secrets: dict[str, str], *, saves_secrets: bool = True
    ) -> Job:
        """Make the job's folder, unless an earlier call, whose reply was lost, has made it."""
        path = _folder_of(root, plan.id)
        if (root.cleaned / plan.id).exists():
            raise NoSuchJob(f"job {plan.id} has ended already, and has been cleaned")
        record = {
            "plan": records.to_json(plan),
            "tasks": [["node" if plan.is_node else "worker", 0]],
            "requires": plan.requires,
            "accepted_by": Process.current(),
            "has_secrets": bool(secrets.keys() - {NOTIFY_URL}),
        }
        with _new_folder(path) as folder:
            records.write(folder / "job.json", record)
            if secrets and saves_secrets:
                Secrets(folder).save(secrets)
        return cls.open(root, plan.id)

    @classmethod
    def each(
        cls, root: Root, after: str = "", on_newer: Callable[[str], None] = lambda _: None
    ) -> Iterator[Job]:
        """Yield jobs and sweeps in id order. Pass a later release's job ids to `on_newer`."""
        for group in sorted(name for name in files.names_in(root.jobs) if name > after):
            try:
                yield cls.open(root, group)
            except NewerFormat:
                on_newer(group)
            except NoSuchJob:
                continue

    def discard(self) -> None:
        """Undo `create`."""
        self.mark_removed()
        files.remove(self.path)
        files.remove(self.path.parent)

    def mark_removed(self) -> None:
        """Rename the job's record away, so that its remains are not taken for a purged job's."""
        (self.path / "job.json").rename(self.path.parent / REMOVED)

    def withdraw(self) -> bool:
        """Discard the job unless a runner has taken it. A later runner sees that it is gone."""
        record, aside = self.path / "job.json", tempfiles.name_for(self.path / "job.json")
        record.rename(aside)
        if self.task.supervisor.generation():
            aside.rename(record)
            return False
        files.remove(self.path.parent)
        return True

    @classmethod
    def forbid(cls, root: Root, job_id: str) -> bool:
        """Occupy the job's folder, so that `create` cannot succeed. Return False if it has."""
        path = _folder_of(root, job_id)
        with _new_folder(path) as folder:
            (folder / "forbidden").touch(0o600)
        return (path / "forbidden").exists()

    def is_asked_to_stop(self) -> bool:
        return self.stop_requests.strongest() is not None

    def wake_runner(self) -> None:
        """Wake the job's runner, so that it sees a request at once."""
        if runner := self.task.supervisor.last_holder():
            runner.signal(signal.SIGUSR1)

    def require_secrets(self) -> None:
        """Raise if the secrets were deleted, by a purge or a runner killed while ending the job."""
        if self._record.get("has_secrets") and not self.secrets.variables():
            whole = self.plan.shape.job if self.plan.shape else self.id
            raise FerryError(
                f"the job cannot start, because its secrets have been deleted on {host_name()}",
                f"ferry resume {whole} sends them again",
            )

    def lost(self, reason: str) -> Outcome:
        return Outcome(
            State.LOST, None, reason, f"ferry resume {self.id} goes on from its checkpoints"
        )

    def cancelled_while_waiting(self) -> Outcome:
        if reason := self.pipeline.why_called_off():
            return Outcome(State.CANCELLED, None, reason)
        exit_code = 128 + _SIGNALS[self.stop_requests.strongest() or CANCEL]
        again = " again" if self.task.status().started else ""
        return Outcome(State.CANCELLED, exit_code, f"it was cancelled before it started{again}")

    def status_after(self, outcome: Outcome) -> Status:
        state, exit_code, reason, hint, *_ = outcome
        return self.task.status()._replace(
            state=state, exit_code=exit_code, ended=time.time(), reason=reason, hint=hint
        )

    def record_end(self, outcome: Outcome) -> None:
        self._drop_secrets()
        self.task.write_status(self.status_after(outcome))
        self.task.drop_ballast()

    def _drop_secrets(self) -> None:
        self.secrets.delete()
        self.variables_file.unlink(missing_ok=True)


class Sweep(Job):
    """Number 0 of a group of trials. It holds their plan, and runs nothing itself."""

    def __init__(self, root: Root, job_id: str, record: Json, role: str, index: int) -> None:
        super().__init__(root, job_id, record, role, index)
        self.stop_requests = SweepStopRequests(self.path, self._requests_of_running_trials)
        self._trials: dict[int, Job] = {}

    def trial(self, number: int) -> Job:
        if number not in self._trials:
            if number not in self.trial_numbers():
                return super().trial(number)
            trial_id, task = f"{self.id}.{number}", self.task
            self._trials[number] = Trial(self, trial_id, self._record, task.role, task.index)
        return self._trials[number]

    def trial_numbers(self) -> Sequence[int]:
        return self.plan.trial_table.numbers

    def trials_with_folders(self) -> list[Job]:
        numbers = map(int, filter(str.isdigit, files.names_in(self.path.parent)))
        return [self.trial(number) for number in sorted(numbers) if number]

    def _requests_of_running_trials(self) -> list[StopRequests]:
        begun = (trial for trial in self.trials_with_folders() if not trial.is_waiting_trial())
        return [trial.stop_requests for trial in begun if trial.status().is_active]


class Trial(Job):
    """One row of a sweep. Until it starts, its status follows from the sweep's."""

    sweep: Job

    def __init__(self, sweep: Job, job_id: str, record: Json, role: str, index: int) -> None:
        super().__init__(sweep.root, job_id, record, role, index)
        self.sweep, self.secrets, self.pipeline = sweep, sweep.secrets, sweep.pipeline
        self.stop_requests = TrialStopRequests(self.path, sweep.stop_requests, self.task)

    @cached_property
    def plan(self) -> Plan:
        return self.sweep.plan.trial(self.number)

    def is_waiting_trial(self) -> bool:
        return not self.task.has_status()

    def status(self) -> Status:
        if not self.is_waiting_trial():
            return self.task.status()
        whole = self.sweep.status()
        # A sweep that ended with no count of trials failed while it was being prepared.
        if whole.state in (State.FAILED, State.LOST) and not whole.trials:
            return Status(whole.state, reason=whole.reason, hint=whole.hint)
        if self.is_asked_to_stop() or not whole.is_active:
            state, exit_code, reason, *_ = self.cancelled_while_waiting()
            return Status(state, exit_code, reason=reason)
        return Status(State.QUEUED)

    def _drop_secrets(self) -> None:
        """Do nothing, since the secrets are the sweep's."""


class NodeTask(Job):
    """One task in a job's folder, JOB:ROLE-INDEX. Those of a node are supervised like jobs."""

    def __init__(self, root: Root, job_id: str, record: Json, role: str, index: int) -> None:
        super().__init__(root, job_id, record, role, index)
        self.stop_requests = StopRequests(self.task.path)

    def _drop_secrets(self) -> None:
        """Do nothing, since the secrets are the node's."""


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then appears at `path` unless another is there already."""
    temporary = files.private_folder(tempfiles.name_for(path))
    try:
        yield temporary
        os.rename(temporary, path)
    except OSError as error:
        files.remove(temporary)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def surviving_files(group: Path) -> Path | None:
    """Return a working copy with files in it, if a purge has taken the record of its job."""
    if (group / "0" / "job.json").exists() or (group / REMOVED).exists():
        return None
    for work in sorted(group.glob("*/*/work")):
        if any(names for _, _, names in os.walk(work)):
            return work
    return None


def _missing(job_id: str) -> NoSuchJob:
    return NoSuchJob(f"{host_name()} has no job {job_id}; it may have been cleaned")


def _folder_of(root: Root, job_id: str) -> Path:
    match = _JOB_ID.fullmatch(job_id)
    if not match:
        raise NoSuchJob(f"{job_id!r} is not a job id")
    return root.jobs / match[1] / (match[2] or "0")
