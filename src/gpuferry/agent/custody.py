"""Looking after jobs from outside: starting them, judging their state, and reaching them."""

from __future__ import annotations

import signal
import time
from abc import ABC, abstractmethod
from typing import Any

from gpuferry.agent.errors import DISK_FULL, FerryError
from gpuferry.agent.jobs import Job, Outcome, State
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.naming import host_name
from gpuferry.agent.processes import Process
from gpuferry.agent.protocol import Channel
from gpuferry.agent.records import Json

_SUPERVISOR_START_S = 30
_REVIVAL_S = 2


class Custody(ABC):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def start(self, job: Job) -> None:
        """See the job into a steward's hands, or take it back."""
        self._launcher.start(job, again=True)
        began = time.monotonic()
        while not job.task.supervisor.generation():
            waited_s = time.monotonic() - began
            if waited_s > _SUPERVISOR_START_S:
                job.discard()
                raise FerryError(
                    f"could not start the job's supervisor on {host_name()}",
                    "check your disk quota and your limit on processes there",
                )
            time.sleep(max(0.002, waited_s / 10))

    @abstractmethod
    def state(self, job: Job) -> State:
        """Asking also mends a job that has lost its steward, or declares it ended."""

    @abstractmethod
    def is_unheard_of(self, job: Job) -> bool:
        """Whether its state is only the last that was known."""

    def is_going(self, job: Job) -> bool:
        """Cheap enough to ask between any two looks at its logs."""
        return self.state(job).is_active and not self.is_unheard_of(job)

    def details(self, job: Job) -> Json:
        """For its report."""
        return {"hosts": [job.plan.host]}

    def remark(self, job: Job) -> tuple[object, str] | None:
        """What to tell a follower that is in no log: a gist, and words that go with it."""
        return None

    def deliver_request(self, job: Job) -> None:
        if steward := job.task.supervisor.last_holder():
            steward.signal(signal.SIGUSR1)

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        """Make a call on the job's machine, if that is another than this."""
        return NotImplemented


class HostCustody(Custody):
    def state(self, job: Job) -> State:
        state, supervisor = job.task.state(), job.task.supervisor
        if not state.is_active:
            return state
        owner = _owner(job)
        # Only its own host can tell that a job is gone. Until it has a steward, its agent answers.
        if not owner.is_here or owner.is_alive:
            return state
        attempt = job.task.last_attempt()
        start = attempt.start()
        if owner.predates_reboot:
            lost = job.lost(f"{host_name()} was restarted")
            return _declare(job, Outcome("succeeded", 0) if attempt.has_succeeded() else lost)
        if start and not (
            start.keeper.is_alive or attempt.processes() or attempt.exit_record.exists()
        ):
            return _declare(job, job.lost("all its processes are gone, leaving no exit status"))
        if job.task.state().is_active:
            self._launcher.start(job)
            deadline = time.monotonic() + _REVIVAL_S
            while time.monotonic() < deadline and job.task.state().is_active:
                if supervisor.is_held() and not attempt.exit_record.exists():
                    break
                time.sleep(0.02)
        return job.task.state()

    def is_unheard_of(self, job: Job) -> bool:
        """Its host, which is another that shares this home, has gone silent."""
        return not _owner(job).is_here and not job.task.supervisor.is_held()


def _owner(job: Job) -> Process:
    return job.task.supervisor.last_holder() or job.accepted_by


def _declare(job: Job, outcome: Outcome) -> State:
    job.task.drop_ballast()
    try:
        if job.task.supervisor.take() and job.task.state().is_active:
            job.finish(outcome)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        return job.task.state()._replace(state=outcome.state, reason=outcome.reason)
    return job.task.state()
