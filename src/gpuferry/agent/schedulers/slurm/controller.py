"""Finds a Slurm job's status from the login node. Slurm's state overrides the job folder's."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers.slurm import commands, endings, inside_agent, queue
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.schedulers.slurm.queue import Entry, Queue, Snapshot
from gpuferry.agent.schedulers.slurm.site import Site
from gpuferry.agent.schedulers.slurm.submission import SlurmJob, Submission, could_be, tag_of
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.slurm import UNSHARED_ROOT
from gpuferry.core.model.state import CANCEL, KILL, Outcome, State, Status, deserves_retry
from gpuferry.core.rpc import relay
from gpuferry.core.rpc.protocol import Channel, Connection
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.locks import HEARTBEAT_S
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_PATIENCE_S = 10  # for a command that waits for Slurm's answer
_FOLLOWING_S = 0.5  # how often following a job checks Slurm, and not just the job's folder
_STOPPING_S = 20  # what a supervisor may need, beyond the job's grace, to stop it
_ID_REUSE_AFTER_S = 2 * 86400
_NOT_THE_JOBS_FAULT = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")
_CLOCK_SLACK_S = 2  # between login nodes
_ESTIMATE_STEP_S = 600  # a smaller change in the expected start is not reported


class SlurmJobController(JobController):
    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(spawner)
        self.site = Site(root)
        self._root = root
        self._queues: dict[str | None, Queue] = {}
        self._inside: dict[tuple[str, bool], Connection] = {}
        self._opening = threading.Lock()
        self._next_look: dict[str, float] = {}
        self._confirmed_until: dict[str, float] = {}
        self._cancelled: set[str] = set()

    def start(self, job: Job) -> None:
        """Start the stager, wait briefly for Slurm's answer, and raise if Slurm refuses the job."""
        super().start(job)
        began = time.monotonic()
        while (status := job.task.status()).is_active:
            submission, waited_s = Submission(job), time.monotonic() - began
            is_building = submission.was_held() and submission.slurm_job()
            if submission.is_handed_over() or is_building or waited_s > _PATIENCE_S:
                return
            time.sleep(max(0.005, waited_s / 10))
        if status.state == State.FAILED and not (status.hosts or Submission(job).is_handed_over()):
            raise FerryError(status.reason or "the job could not be submitted", status.hint)

    def status(self, job: Job) -> Status:
        return self._reconcile(job, _PATIENCE_S)

    def is_active_now(self, job: Job) -> bool:
        if time.monotonic() < self._next_look.get(job.id, 0):
            return job.status().is_active
        self._next_look[job.id] = time.monotonic() + _FOLLOWING_S
        return self._reconcile(job, 0).is_active and not self._is_foreign(job)

    def is_status_stale(self, job: Job) -> bool:
        slurm_job = Submission(job).slurm_job()
        is_silent = self._is_foreign(job) or bool(slurm_job and self._queue(slurm_job).is_silent)
        return is_silent and not job.task.supervisor.is_held()

    def details(self, job: Job) -> Json:
        slurm_job, entry = Submission(job).slurm_job(), self._waiting_entry(job)
        return {
            "hosts": list(job.task.status().hosts),
            "login": host_name(),
            "slurm_job": slurm_job and slurm_job.id,
            "expected_start": entry and entry.start,
        }

    def notice(self, job: Job) -> tuple[object, str] | None:
        entry = self._waiting_entry(job)
        if entry is None or entry.reason == "None":
            return None
        key = entry.reason, (entry.start or 0) // _ESTIMATE_STEP_S
        return key, f"queued: {queue.waiting(entry)}"

    def deliver_request(self, job: Job) -> None:
        super().deliver_request(job)  # this wakes a stager; a supervisor on a node polls
        slurm_job = Submission(job).slurm_job()
        if slurm_job and (job.plan.sweep or job.is_waiting_trial()):
            # Only a whole sweep gets the filter: with it, scancel of one array task would cancel
            # all the tasks that are pending with it.
            only_waiting = ["--state=PENDING"] if job.plan.sweep else []
            # A trial that starts anyway finds the stop request.
            commands.try_run("scancel", *only_waiting, slurm_job.id, cluster=slurm_job.cluster)
        self.status(job)

    def warning(self, job: Job) -> str | None:
        return None if Submission(job).is_handed_over() else super().warning(job)

    def has_child_jobs(self, job: Job) -> bool:
        slurm_job = Submission(job).slurm_job()
        if not (slurm_job and (snapshot := self._queue(slurm_job).look(_PATIENCE_S))):
            return False
        if snapshot.asked < (job.status().ended or 0):
            # The snapshot predates the job's end, so it may lack the jobs that it submitted last.
            with suppress(FerryError):
                snapshot = self._queue(slurm_job).ask()
        inside = f"{job.path.parent}/"
        return any(
            entry.folder.startswith(inside) and entry.folder != tag_of(job) and not entry.has_ended
            for entry in snapshot.entries.values()
        )

    def is_elsewhere(self) -> bool:
        return True

    def relay(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        status, slurm_job = job.task.status(), Submission(job).slurm_job()
        if not (slurm_job and status.state == State.RUNNING and job.task.supervisor.is_held()):
            raise FerryError(f"job {job.id} is not running")
        own_id = status.allocation or slurm_job.id  # srun does not accept an array task's id
        sees_gpus = operation == "visit"  # `visit` starts a shell, which needs the GPUs
        with self._opening:
            inside = self._inside.get((job.id, sees_gpus))
            if not inside or inside.failure:
                inside = self._inside[job.id, sees_gpus] = inside_agent.connect(
                    self._root, slurm_job._replace(id=own_id), status.hosts[0], sees_gpus=sees_gpus
                )
        return relay.relay(channel, inside, operation, job=job.id, **arguments)

    def _reconcile(self, job: Job, patience_s: float) -> Status:
        status = job.status()
        if not status.is_active or self._is_foreign(job):
            return status
        submission = Submission(job)
        slurm_job = submission.slurm_job()
        is_staged = slurm_job and submission.is_handed_over()
        if not (is_staged or submission.is_the_sweeps or job.task.supervisor.is_held()):
            self._spawner.start(job)
        if not slurm_job or job.plan.sweep:
            return status
        snapshot = self._queue(slurm_job).look(patience_s)
        if not snapshot or snapshot.asked < slurm_job.at:
            return self._enforce_request(job, slurm_job, None) or status
        if not submission.is_latest():  # it was submitted anew while Slurm was asked
            return job.status()
        self._cancel_twins(job, slurm_job, snapshot)
        entry = snapshot.entries.get(slurm_job.id)
        if entry is None and snapshot.asked < slurm_job.at + _CLOCK_SLACK_S:
            return status
        if entry and not _is_ours(job, slurm_job, entry):
            entry = None
        if entry is None or entry.has_ended:
            return self._settle(job, submission, slurm_job, entry)
        if ended := self._enforce_request(job, slurm_job, entry):
            return ended
        if waiting := self._waiting_entry(job):
            return status._replace(state=State.QUEUED, gpus=[], reason=queue.waiting(waiting))
        if entry.state in ("SUSPENDED", "STOPPED"):
            return status._replace(reason="Slurm has suspended it")
        return status

    def _waiting_entry(self, job: Job) -> Entry | None:
        submission = Submission(job)
        if not (slurm_job := submission.slurm_job()) or not submission.is_handed_over():
            return None
        job = next((trial for trial in job.trials() if trial.is_waiting_trial()), job)
        slurm_job = Submission(job).slurm_job() or slurm_job
        snapshot = self._queue(slurm_job).look(0) if job.status().is_active else None
        entry = snapshot.entries.get(slurm_job.id) if snapshot else None
        if not (snapshot and entry and entry.state.startswith(("PENDING", "REQUEUE"))):
            return None
        if entry.reason == "JobHeldUser" and snapshot.asked < submission.handed_over_at():
            entry = entry._replace(reason="None")  # the stager has released its hold since
        # A snapshot from before the supervisor's last heartbeat on a node is out of date.
        has_started = job.task.status().hosts and job.task.supervisor.last_beat() > snapshot.asked
        return None if has_started else entry

    def _enforce_request(self, job: Job, slurm_job: SlurmJob, entry: Entry | None) -> Status | None:
        """Cancel through Slurm a job that has no supervisor on a node, or whose stop is overdue."""
        request = job.stop_requests.strongest()
        if request is None:
            return None
        is_waiting = not job.task.supervisor.is_held() or bool(self._waiting_entry(job))
        allowed_s = _STOPPING_S + (0 if request == KILL else job.plan.grace_s)
        is_overdue = entry and time.time() - job.stop_requests.made_at(request) > allowed_s
        if is_waiting or (is_overdue and request in (CANCEL, KILL)):
            self._cancel(slurm_job.id, slurm_job.cluster)
        if is_waiting and slurm_job.id in self._cancelled:
            return self.declare(job, job.cancelled_while_waiting())
        return None

    def _cancel_twins(self, job: Job, slurm_job: SlurmJob, snapshot: Snapshot) -> None:
        if job.sweep:  # a duplicate array is too slow to find, and exits by itself
            return
        for slurm_id, entry in snapshot.entries.items():
            if (
                could_be(job, slurm_id, entry.folder)
                and entry.state == "PENDING"
                and slurm_id != slurm_job.id
            ):
                self._cancel(slurm_id, slurm_job.cluster)

    def _cancel(self, slurm_id: str, cluster: str | None) -> None:
        if slurm_id in self._cancelled:
            return
        if commands.try_run("scancel", slurm_id, cluster=cluster):
            self._cancelled.add(slurm_id)

    def _settle(
        self, job: Job, submission: Submission, slurm_job: SlurmJob, entry: Entry | None
    ) -> Status:
        """Retry or end a job that Slurm is done with, whose supervisor recorded no end."""
        files.refresh_nfs_cache(job.task.path)
        if not ((status := job.task.status()).is_active and submission.is_latest()):
            return status
        if entry is None:
            try:
                if self._may_yet_live(job, slurm_job):
                    return status
                entry = self._queue(slurm_job).sacct_entry(
                    slurm_job.id, lambda: self._unsettled_ids(slurm_job)
                )
            except Unreachable:
                return status
            if entry and not (entry.has_ended and _is_ours(job, slurm_job, entry)):
                entry = None
        outcome = submission.withdrawal() or _outcome(job, entry)
        attempt = job.task.last_attempt()
        is_spent = attempt.start() or (entry and entry.state in _NOT_THE_JOBS_FAULT)
        request = job.stop_requests.strongest()
        is_due = deserves_retry(outcome, attempt.number, job.plan.retries, request)
        if entry and is_spent and is_due:
            attempt.record_verdict(outcome)
            job.task.supervisor.revoke()
            submission.open_next()
            job.task.write_status(status := status._replace(state=State.QUEUED, gpus=[]))
            self._spawner.start(job, again=True)
            return status
        return self.declare(job, outcome)

    def _may_yet_live(self, job: Job, slurm_job: SlurmJob) -> bool:
        """Double-check a job that `squeue` did not list, since some sites cache its answers."""
        claim = job.task.supervisor
        if claim.is_held() and time.time() - claim.last_beat() < 3 * HEARTBEAT_S:
            return True
        if time.monotonic() < self._confirmed_until.get(slurm_job.id, 0):
            return True
        try:
            described = commands.run(
                "scontrol", "show", "job", slurm_job.id, cluster=slurm_job.cluster
            )
        except Refused:
            return False
        self._confirmed_until[slurm_job.id] = time.monotonic() + _PATIENCE_S
        return f"WorkDir={tag_of(job)}" in described or not _may_be_reused(slurm_job)

    def _unsettled_ids(self, slurm_job: SlurmJob) -> list[str]:
        active = (job for job in Job.each(self._root) if job.task.status().is_active)
        others = (Submission(job).slurm_job() for job in active)
        return [other.id for other in others if other and other.cluster == slurm_job.cluster]

    def _is_foreign(self, job: Job) -> bool:
        """Say whether the job went to another cluster whose login nodes share this home."""
        try:
            return job.plan.slurm_request.site != self.site.name()
        except FerryError:
            return True

    def _queue(self, slurm_job: SlurmJob) -> Queue:
        return self._queues.setdefault(slurm_job.cluster, Queue(self.site.cache, slurm_job.cluster))


def _is_ours(job: Job, slurm_job: SlurmJob, entry: Entry) -> bool:
    """Say whether the entry is this job's.

    Plug-ins can change the working folder, so it is compared only if the id may have been reused.
    """
    return entry.folder == tag_of(job) or not _may_be_reused(slurm_job)


def _may_be_reused(slurm_job: SlurmJob) -> bool:
    return time.time() - slurm_job.at > _ID_REUSE_AFTER_S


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
    if job.is_asked_to_stop():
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
        log_tail = "".join(f"\n    {line}" for line in log.strip().splitlines()[-6:])
        hint = "check that the nodes have Python 3.8 or newer, and see the same files"
        return Outcome(
            State.FAILED, None, f"ferry's agent did not start on the node:{log_tail}", hint
        )
    unshared = f"{UNSHARED_ROOT} {job.root.path}"
    hint = "set `root` for this target to a folder that the nodes share; ferry doctor finds one"
    if entry:
        return Outcome(State.FAILED, None, f"Slurm could not start the job: {unshared}", hint)
    reason = f"it left Slurm's queue without running: it was cancelled there, or {unshared}"
    return Outcome(State.CANCELLED, None, reason, f"ferry rerun {job.id}, or else {hint}")
