"""Defines how an agent starts a job, finds its true status, and passes requests on to it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any

from gpuferry.agent.run import logout
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store import endings
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.state import Outcome, State, Status
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_SUPERVISOR_START_S = 30
_SHORTEST_PAUSE_S = 0.2  # between scans of all trials while a sweep's logs are followed


class JobController(ABC):
    """Starts one scheduler's jobs, and corrects their recorded status from outside."""

    saves_secrets = True  # whether secrets go in the job's folder, rather than to its scheduler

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
        except FerryError:
            # A resent submission may find that its job has already run and failed: not a refusal.
            if not (job.exists() and job.status().started):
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
            # The spawner repeats this only now and then, in case the watchdog has been killed.
            self._spawner.start(job)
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
        """Say whether the job's status may be out of date, being only the last one known."""

    def is_active_now(self, job: Job) -> bool:
        """Say whether the job is active, cheaply enough to ask between reads of its logs."""
        return self.status(job).is_active and not self.is_status_stale(job)

    def details(self, job: Job) -> Json:
        """Return what the scheduler adds to the job's report."""
        return {"hosts": [job.plan.host]}

    def notice(self, job: Job) -> tuple[object, str] | None:
        """Return a key and a notice to show beside the logs, once each time the key changes."""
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
        """Bring the job's folder up to date, if it is only a copy of the one that the job uses."""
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


class ControllerWrapper(JobController):
    """Passes everything on to another controller, for a subclass to add to."""

    def __init__(self, inner: JobController) -> None:
        self._inner = inner
        self.saves_secrets = inner.saves_secrets

    def admit(self, job: Job, facts: HostFacts) -> None:
        self._inner.admit(job, facts)

    def start(self, job: Job) -> None:
        self._inner.start(job)

    def status(self, job: Job) -> Status:
        return self._inner.status(job)

    def is_status_stale(self, job: Job) -> bool:
        return self._inner.is_status_stale(job)

    def details(self, job: Job) -> Json:
        return self._inner.details(job)

    def notice(self, job: Job) -> tuple[object, str] | None:
        return self._inner.notice(job)

    def deliver_request(self, job: Job) -> None:
        self._inner.deliver_request(job)

    def warning(self, job: Job) -> str | None:
        return self._inner.warning(job)

    def has_child_jobs(self, job: Job) -> bool:
        return self._inner.has_child_jobs(job)

    def gather_outputs(self, job: Job) -> None:
        self._inner.gather_outputs(job)

    def is_elsewhere(self) -> bool:
        return self._inner.is_elsewhere()

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        return self._inner.relay(job, channel, operation, **arguments)


class SweepController(ControllerWrapper):
    """Judges a sweep as one job, by asking the scheduler's controller about each trial."""

    def __init__(self, inner: JobController) -> None:
        super().__init__(inner)
        self._ended: dict[str, Status] = {}
        self._tallies: dict[str, dict[str, int]] = {}
        self._next_look: dict[str, float] = {}

    def status(self, job: Job) -> Status:
        status, began = self._inner.status(job), time.monotonic()
        if status.trials and not status.is_active:
            self._tallies[job.id] = status.trials
            return status
        # A remote scheduler can end any trial without ferry's knowledge, so ask about each.
        if self._inner.is_elsewhere():
            statuses = list(map(self._status_of_trial, job.trials()))
        else:
            statuses = list(endings.statuses_of_trials(job, self._status_of_trial))
        self._tallies[job.id] = endings.count_states(statuses)
        took_s = time.monotonic() - began
        self._next_look[job.id] = began + max(_SHORTEST_PAUSE_S, 10 * took_s)
        if status.state != State.QUEUED:
            return status
        if not any(each.is_active for each in statuses):
            endings.conclude_sweep(job)
            return job.status()
        started = endings.first_start(statuses)
        if any(each.state == State.RUNNING for each in statuses):
            return status._replace(state=State.RUNNING, started=started, reason=None)
        waiting = next((each.reason for each in statuses if each.is_active and each.reason), None)
        return status._replace(started=started, reason=status.reason or waiting)

    def is_active_now(self, job: Job) -> bool:
        if time.monotonic() < self._next_look.get(job.id, 0):
            return job.status().is_active
        return super().is_active_now(job)

    def details(self, job: Job) -> Json:
        table = job.plan.trial_table
        return {
            **self._inner.details(job),
            "trials": self._tallies[job.id],
            "metric": table.metric,
            "parts": table.parts,
            "own_numbers": table.own_numbers,
        }

    def notice(self, job: Job) -> tuple[object, str] | None:
        tally = dict(self._tallies.get(job.id, {}))
        if set(tally) <= {State.QUEUED}:
            # The first trial may have begun since the tally was made.
            has_begun = not job.trial(job.trial_numbers()[0]).is_waiting_trial()
            return None if has_begun else self._inner.notice(job)
        tally[State.QUEUED] = tally.get(State.QUEUED, 0) + tally.pop(State.PREPARING, 0)
        words = ", ".join(f"{count} {state}" for state, count in tally.items() if count)
        return words, f"trials: {words}"

    def deliver_request(self, job: Job) -> None:
        self._inner.deliver_request(job)
        self.status(job)

    def _status_of_trial(self, trial: Job) -> Status:
        status = self._ended.get(trial.id) or self._inner.status(trial)
        if not status.is_active:
            self._ended[trial.id] = status
        return status
