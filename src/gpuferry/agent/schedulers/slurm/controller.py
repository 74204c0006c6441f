"""A Slurm job as the login node sees it. Slurm's word outranks the job's folder."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers.slurm import commands, endings, queue
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.schedulers.slurm.inside_agent import InsideAgent
from gpuferry.agent.schedulers.slurm.queue import Entry, Queue, Snapshot
from gpuferry.agent.schedulers.slurm.site import Site
from gpuferry.agent.schedulers.slurm.submission import SlurmJob, Submission, could_be, tag_of
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import KILL, Outcome, State, Status, deserves_retry
from gpuferry.core.rpc import relay
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.locks import HEARTBEAT_S
from gpuferry.core.system.records import Json

_PATIENCE_S = 10  # for a command that waits for Slurm's answer
_FOLLOWING_S = 0.5  # between a follower's looks at more than the job's state
_STOPPING_S = 20  # what a supervisor may need, beyond the job's grace, to stop it
_NUMBERS_LAST_S = 2 * 86400
_NOT_THE_JOBS_FAULT = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")
_CLOCK_SLACK_S = 2  # between login nodes
_ESTIMATE_STEP_S = 600  # a start that moves by less is not worth a line


class SlurmJobController(JobController):
    def __init__(self, root: Root, launcher: Spawner) -> None:
        super().__init__(launcher)
        self.site = Site(root)
        self._root = root
        self._queues: dict[str | None, Queue] = {}
        self._inside: dict[tuple[str, bool], InsideAgent] = {}
        self._opening = threading.Lock()
        self._next_look: dict[str, float] = {}
        self._confirmed_until: dict[str, float] = {}
        self._cancelled: set[str] = set()

    def start(self, job: Job) -> None:
        """Wait for Slurm's answer, if it comes soon, and raise if that is a refusal."""
        super().start(job)
        began = time.monotonic()
        while (status := job.task.status()).is_active:
            booking, waited_s = Submission(job), time.monotonic() - began
            is_building = booking.was_held() and booking.booked()
            if booking.is_handed_over() or is_building or waited_s > _PATIENCE_S:
                return
            time.sleep(max(0.005, waited_s / 10))
        if status.state == State.FAILED and not (status.hosts or Submission(job).is_handed_over()):
            raise FerryError(status.reason or "the job could not be submitted", status.hint)

    def status(self, job: Job) -> Status:
        return self._reconcile(job, _PATIENCE_S)

    def is_going(self, job: Job) -> bool:
        if time.monotonic() < self._next_look.get(job.id, 0):
            return job.status().is_active
        self._next_look[job.id] = time.monotonic() + _FOLLOWING_S
        return self._reconcile(job, 0).is_active and not self._is_foreign(job)

    def is_unheard_of(self, job: Job) -> bool:
        booked = Submission(job).booked()
        is_silent = self._is_foreign(job) or bool(booked and self._queue(booked).is_silent)
        return is_silent and not job.task.supervisor.is_held()

    def details(self, job: Job) -> Json:
        booked, entry = Submission(job).booked(), self._waiting_entry(job)
        return {
            "hosts": list(job.task.status().hosts),
            "login": host_name(),
            "slurm_job": booked and booked.id,
            "expected_start": entry and entry.start,
        }

    def remark(self, job: Job) -> tuple[object, str] | None:
        entry = self._waiting_entry(job)
        if entry is None or entry.reason == "None":
            return None
        return (
            entry.reason,
            (entry.start or 0) // _ESTIMATE_STEP_S,
        ), f"queued: {queue.waiting(entry)}"

    def deliver_request(self, job: Job) -> None:
        super().deliver_request(job)  # to a stager; a supervisor on a node looks for itself
        booked = Submission(job).booked()
        if booked and (job.plan.sweep or job.is_waiting_trial()):
            with suppress(FerryError):  # should one start all the same, it finds the request
                # Given a filter and one task, scancel would take every task that waits with it.
                only_waiting = ["--state=PENDING"] * bool(job.plan.sweep)
                commands.run("scancel", *only_waiting, booked.id, cluster=booked.cluster)
        self.status(job)

    def warning(self, job: Job) -> str | None:
        return None if Submission(job).is_handed_over() else super().warning(job)

    def has_offspring(self, job: Job) -> bool:
        booked = Submission(job).booked()
        snapshot = self._queue(booked).look(_PATIENCE_S) if booked else None
        entries = snapshot.entries.values() if snapshot else ()
        inside = f"{job.path.parent}/"
        return any(
            entry.folder.startswith(inside) and entry.folder != tag_of(job) and not entry.has_ended
            for entry in entries
        )

    def is_elsewhere(self) -> bool:
        return True

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        status, booked = job.task.status(), Submission(job).booked()
        if not (booked and status.state == State.RUNNING and job.task.supervisor.is_held()):
            raise FerryError(f"job {job.id} is not running")
        inside = booked._replace(id=status.allocation or booked.id)  # srun takes no array's id
        key = job.id, operation == "visit"  # whose shell is to see the GPUs
        with self._opening:
            if not (key in self._inside and self._inside[key].is_open):
                node = status.hosts[0]
                self._inside[key] = InsideAgent(self._root, inside, node, sees_gpus=key[1])
        return relay.relay(
            channel, self._inside[key].connection, operation, job=job.id, **arguments
        )

    def _reconcile(self, job: Job, patience_s: float) -> Status:
        status = job.status()
        if not status.is_active or self._is_foreign(job):
            return status
        booking = Submission(job)
        booked = booking.booked()
        is_staged = booked and booking.is_handed_over()
        if not (is_staged or booking.is_the_sweeps or job.task.supervisor.is_held()):
            self._spawner.start(job)
        if not booked or job.plan.sweep:
            return status
        snapshot = self._queue(booked).look(patience_s)
        if not snapshot or snapshot.asked < booked.at:
            return self._enforce_request(job, booked, None) or status
        if Submission(job).number != booking.number:  # it was submitted anew while Slurm was asked
            return job.status()
        self._cancel_twins(job, booked, snapshot)
        entry = snapshot.entries.get(booked.id)
        if entry is None and snapshot.asked < booked.at + _CLOCK_SLACK_S:
            return status
        if entry and not _is_ours(job, booked, entry):
            entry = None
        if entry is None or entry.has_ended:
            return self._settle(job, booking, booked, entry)
        if ended := self._enforce_request(job, booked, entry):
            return ended
        if waiting := self._waiting_entry(job):
            return status._replace(state=State.QUEUED, gpus=[], reason=queue.waiting(waiting))
        if entry.state in ("SUSPENDED", "STOPPED"):
            return status._replace(reason="Slurm has suspended it")
        return status

    def _waiting_entry(self, job: Job) -> Entry | None:
        booking = Submission(job)
        if not (booked := booking.booked()) or not booking.is_handed_over():
            return None
        job = next((trial for trial in job.trials() if trial.is_waiting_trial()), job)
        booked = Submission(job).booked() or booked
        snapshot = self._queue(booked).look(0) if job.status().is_active else None
        entry = snapshot.entries.get(booked.id) if snapshot else None
        if not (snapshot and entry and entry.state.startswith(("PENDING", "REQUEUE"))):
            return None
        # An answer from before its node's last sign of life is out of date.
        has_started = job.task.status().hosts and job.task.supervisor.last_beat() > snapshot.asked
        return None if has_started else entry

    def _enforce_request(self, job: Job, booked: SlurmJob, entry: Entry | None) -> Status | None:
        """A supervisor on a node stops the job itself. Without one, or should it fail, scancel."""
        request = job.firmest_request()
        if request is None:
            return None
        is_waiting = not job.task.supervisor.is_held() or bool(self._waiting_entry(job))
        allowed_s = _STOPPING_S + (0 if request == KILL else job.plan.grace_s)
        is_overdue = entry and time.time() - job.requested_at(request) > allowed_s
        if is_waiting or (is_overdue and request in ("cancel", KILL)):
            self._cancel(booked.id, booked.cluster)
        if is_waiting and booked.id in self._cancelled:
            return self.declare(job, job.cancelled_while_waiting())
        return None

    def _cancel_twins(self, job: Job, booked: SlurmJob, snapshot: Snapshot) -> None:
        if job.sweep:  # a twin of an array would take too long to find, and ends by itself
            return
        for slurm_id, entry in snapshot.entries.items():
            if (
                could_be(job, slurm_id, entry.folder)
                and entry.state == "PENDING"
                and slurm_id != booked.id
            ):
                self._cancel(slurm_id, booked.cluster)

    def _cancel(self, slurm_id: str, cluster: str | None) -> None:
        if slurm_id not in self._cancelled:
            with suppress(FerryError):
                commands.run("scancel", slurm_id, cluster=cluster)
                self._cancelled.add(slurm_id)

    def _settle(
        self, job: Job, booking: Submission, booked: SlurmJob, entry: Entry | None
    ) -> Status:
        """Slurm is done with the job, and its supervisor has not said how it ended."""
        files.names_in(job.task.path)  # which makes NFS look anew
        if not (status := job.task.status()).is_active or Submission(job).number != booking.number:
            return status
        if entry is None:
            try:
                if self._may_yet_live(job, booked):
                    return status
                entry = self._queue(booked).account_of(
                    booked.id, lambda: self._unsettled_ids(booked)
                )
            except Unreachable:
                return status
            if entry and not (entry.has_ended and _is_ours(job, booked, entry)):
                entry = None
        outcome = _outcome(job, entry)
        attempt = job.task.last_attempt()
        is_spent = attempt.start() or (entry and entry.state in _NOT_THE_JOBS_FAULT)
        is_due = deserves_retry(outcome, attempt.number, job.plan.retries, job.firmest_request())
        if entry and is_spent and is_due:
            attempt.record_verdict(outcome)
            job.task.supervisor.revoke()
            booking.open_next()
            job.task.write_status(status := status._replace(state=State.QUEUED, gpus=[]))
            self._spawner.start(job, again=True)
            return status
        return self.declare(job, outcome)

    def _may_yet_live(self, job: Job, booked: SlurmJob) -> bool:
        """One listing without it proves little: sites put caches before `squeue`."""
        claim = job.task.supervisor
        if claim.is_held() and time.time() - claim.last_beat() < 3 * HEARTBEAT_S:
            return True
        if time.monotonic() < self._confirmed_until.get(booked.id, 0):
            return True
        try:
            described = commands.run("scontrol", "show", "job", booked.id, cluster=booked.cluster)
        except Refused:
            return False
        self._confirmed_until[booked.id] = time.monotonic() + _PATIENCE_S
        return f"WorkDir={tag_of(job)}" in described or not _may_be_reused(booked)

    def _unsettled_ids(self, booked: SlurmJob) -> list[str]:
        active = (job for job in Job.each(self._root) if job.task.status().is_active)
        others = (Submission(job).booked() for job in active)
        return [other.id for other in others if other and other.cluster == booked.cluster]

    def _is_foreign(self, job: Job) -> bool:
        """It went to another cluster, whose login nodes share this home."""
        try:
            return job.plan.slurm_request.site != self.site.name()
        except FerryError:
            return True

    def _queue(self, booked: SlurmJob) -> Queue:
        return self._queues.setdefault(booked.cluster, Queue(self.site.cache, booked.cluster))


def _is_ours(job: Job, booked: SlurmJob, entry: Entry) -> bool:
    """A site's plug-in can change the tag, but Slurm also uses its numbers again in time."""
    return entry.folder == tag_of(job) or not _may_be_reused(booked)


def _may_be_reused(booked: SlurmJob) -> bool:
    return time.time() - booked.at > _NUMBERS_LAST_S


def _outcome(job: Job, entry: Entry | None) -> Outcome:
    attempt, logged = job.task.last_attempt(), endings.state_in_log(job)
    exit_code = attempt.exit_code()
    if exit_code is None and entry and entry.state == "FAILED" and attempt.start():
        exit_code = entry.exit_code or None
    if attempt.has_succeeded() and not logged:
        return Outcome(State.SUCCEEDED, 0)
    if entry and entry.state not in ("COMPLETED", "FAILED"):
        is_memory = entry.state == "CANCELLED" and logged == "OUT_OF_MEMORY"
        return endings.outcome_of("OUT_OF_MEMORY" if is_memory else entry.state, job, exit_code)
    if job.firmest_request():
        return job.cancelled_while_waiting()
    if not job.task.status().hosts:
        return _never_began(job, entry)
    if logged == endings.REQUEUED or (logged and not entry and attempt.number <= job.plan.retries):
        reason = "it left Slurm's queue while it waited to start again, as by scancel"
        return Outcome(State.CANCELLED, exit_code, reason, f"ferry resume {job.id}")
    if logged:
        return endings.outcome_of(logged, job, exit_code)
    if entry:
        return (attempt.verdict() or endings.outcome_of("FAILED", job))._replace(
            exit_code=exit_code, may_retry=True
        )
    return job.lost("its node fell silent and Slurm has forgotten the job, as after a node failure")


def _never_began(job: Job, entry: Entry | None) -> Outcome:
    if log := endings.log_of(job):
        last_words = "".join(f"\n    {line}" for line in log.strip().splitlines()[-6:])
        hint = "check that the nodes have Python 3.8 or newer, and see the same files"
        return Outcome(
            State.FAILED, None, f"ferry's agent did not start on the node:{last_words}", hint
        )
    unshared = f"the compute nodes cannot use {job.root.path}"
    hint = "set `root` for this target in config.toml to a folder that the nodes share"
    if entry:
        return Outcome(State.FAILED, None, f"Slurm could not start the job: {unshared}", hint)
    reason = f"it left Slurm's queue without running: it was cancelled there, or {unshared}"
    return Outcome(State.CANCELLED, None, reason, f"ferry rerun {job.id}, or else {hint}")
