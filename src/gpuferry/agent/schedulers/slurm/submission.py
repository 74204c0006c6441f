"""The record of a job's calls of sbatch, by which it enters Slurm's queue exactly once.

jobs/GROUP/N/slurm/K/     the Kth time that it is submitted; a requeue is no new submission
    tried.json            written before sbatch is called
    booked.json           Slurm's id, written by sbatch's caller or the starting job, if sooner
    withdrawn.json        why the stager is cancelling it
    handed-over           nothing is left to do on the login node
"""

from __future__ import annotations

import time
from typing import NamedTuple

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome
from gpuferry.core.system import files, records


class SlurmJob(NamedTuple):
    id: str
    cluster: str | None
    at: float


class Submission:
    """The record of one call of sbatch. A trial's first submission is its sweep's job array."""

    def __init__(self, job: Job, number: int | None = None) -> None:
        """Open the submission with that number, or the latest."""
        self._job = job
        self.number = number or max(map(int, files.names_in(job.path / "slurm")), default=1)
        owner = job.sweep if job.sweep and self.number == 1 else job
        self._path = owner.path / "slurm" / str(self.number)
        self.is_the_sweeps = owner is not job

    def is_latest(self) -> bool:
        """Say whether the job has not been submitted anew since."""
        return Submission(self._job).number == self.number

    def open_next(self) -> Submission:
        following = Submission(self._job, self.number + 1)
        files.private_folder(following._path)
        return following

    def mark_tried(self, *, held: bool) -> bool:
        """Record the intent. Return False if sbatch was called before, so Slurm may have it."""
        return records.create(files.private_folder(self._path) / "tried.json", {"held": held})

    def was_held(self) -> bool:
        return bool((records.read(self._path / "tried.json") or {}).get("held"))

    def slurm_job(self) -> SlurmJob | None:
        record = records.read(self._path / "booked.json")
        if record is None:
            return None
        slurm_job = records.from_json(SlurmJob, record)
        return slurm_job._replace(id=slurm_job.id + task_suffix(self._job))

    def confirm(self, slurm_id: str, cluster: str | None) -> bool:
        """Record Slurm's id. Return False for a duplicate that a lost reply has brought about."""
        if not self.slurm_job():  # skip a needless write, since the disk may be full
            record = SlurmJob(slurm_id, cluster, time.time())._asdict()
            records.create(files.private_folder(self._path) / "booked.json", record)
        slurm_job = self.slurm_job()
        return bool(slurm_job and slurm_job.id == slurm_id + task_suffix(self._job))

    def record_withdrawal(self, outcome: Outcome) -> None:
        self._job.task.write_using_ballast(self._path / "withdrawn.json", outcome._asdict())

    def withdrawal(self) -> Outcome | None:
        record = records.read(self._path / "withdrawn.json")
        return Outcome.from_json(record) if record else None

    def hand_over(self) -> None:
        (self._path / "handed-over").touch(0o600)

    def is_handed_over(self) -> bool:
        return "handed-over" in files.names_in(self._path)

    def handed_over_at(self) -> float:
        return (self._path / "handed-over").stat().st_mtime


def task_suffix(job: Job) -> str:
    """Return what follows the number of a job array to name this trial."""
    batch = job.sweep and job.sweep.plan.batch
    return f"_{batch.tasks[job.number - 1]}" if batch else ""


def tag_of(job: Job) -> str:
    """Return the working folder by which ferry recognises the job in Slurm's queue."""
    return str((job.sweep or job).path)


def could_be(job: Job, slurm_id: str, folder: str) -> bool:
    return folder == tag_of(job) and slurm_id.endswith(task_suffix(job))
