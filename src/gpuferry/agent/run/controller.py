"""The interface through which an agent starts, judges and reaches jobs that it does not run."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any

from gpuferry.agent.run import logout
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store import endings
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.state import Outcome, Status
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json

_SUPERVISOR_START_S = 30


class JobController(ABC):
    """A scheduler's view of its jobs from outside. Each scheduler reconciles in its own way."""

    keeps_secrets = True  # in the job's folder, rather than with its scheduler

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner

    def accept(self, job: Job, facts: HostFacts) -> None:
        """Admit and start a job. If this raises, the job is sure never to run."""
        try:
            self.admit(job, facts)
            self.start(job)
        except OSError:
            if not job.exists() or job.withdraw():
                raise

    def admit(self, job: Job, facts: HostFacts) -> None:
        """Register a job whose folder exists, before `start`."""
        return

    def start(self, job: Job) -> None:
        """Wait until a runner has the job, or else discard the job and raise."""
        self._spawner.start(job, again=True)
        began = time.monotonic()
        while not job.task.supervisor.generation():
            job.require()
            self._spawner.start(job)  # now and then, in case what was to start it has been killed
            waited_s = time.monotonic() - began
            if waited_s > _SUPERVISOR_START_S and job.withdraw():
                raise FerryError(
                    f"could not start the job's supervisor on {host_name()}",
                    "check your disk quota and your limit on processes there",
                )
            time.sleep(max(0.001, waited_s / 10))

    @abstractmethod
    def status(self, job: Job) -> Status:
        """Return the job's status, after restarting a lost runner or declaring the job ended."""

    @abstractmethod
    def is_status_stale(self, job: Job) -> bool:
        """Say whether the job's status is only the last that was known."""

    def is_active_now(self, job: Job) -> bool:
        """Say whether the job is active, cheaply enough to ask between reads of its logs."""
        return self.status(job).is_active and not self.is_status_stale(job)

    def details(self, job: Job) -> Json:
        """Return what the scheduler adds to the job's report."""
        return {"hosts": [job.plan.host]}

    def notice(self, job: Job) -> tuple[object, str] | None:
        """Return a key and a text for followers, beside the logs. It is shown once for each key."""
        return None

    def deliver_request(self, job: Job) -> None:
        job.wake_runner()

    def warning(self, job: Job) -> str | None:
        """Return a warning for the user who has just submitted the job."""
        return logout.warning()

    def has_child_jobs(self, job: Job) -> bool:
        """Say whether jobs that this job submitted still work in its folder."""
        return False

    def gather_outputs(self, job: Job) -> None:
        """Bring the job's folder up to date, where that is only a copy."""
        return

    def is_elsewhere(self) -> bool:
        """Say whether the job's processes can be reached only through `relay`."""
        return False

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        """Make a call on the job's machine."""
        raise FerryError(f"job {job.id} runs on no other machine")

    def declare(self, job: Job, outcome: Outcome) -> Status:
        """End a job from outside, because no runner will. Return its status."""
        try:
            job.task.drop_ballast()
            files.private_folder(job.task.path)
            if self._lock_out_runner(job):
                endings.finish(job, outcome)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            return job.status_after(outcome)
        return job.task.status()

    def _lock_out_runner(self, job: Job) -> bool:
        """Keep any runner from writing the job's status again. Return False if it has ended."""
        if is_active := job.task.status().is_active:
            job.task.supervisor.revoke()
        return is_active
