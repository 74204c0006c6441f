"""The status and control of jobs on a host without a scheduler, judged by their processes."""

from __future__ import annotations

import os
import time

from gpuferry.agent.queue.ledger import Ledger, user_name
from gpuferry.agent.queue.waitlist import Position, Waitlist
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.state import Outcome, State, Status
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_RESTART_TIMEOUT_S = 2
_FIRST_SUPERVISOR_S = 5  # how long a newly started trial may be without a supervisor


class HostJobController(JobController):
    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(spawner)
        self._root = root

    def admit(self, job: Job, facts: HostFacts) -> None:
        """Queue a new job now, so that the time spent preparing it does not cost it its place.

        A later step of a pipeline queues only when its turn has come.
        """
        is_new = not (job.task.supervisor.generation() or job.plan.after)
        if is_new and (job.plan.gpus.number or job.plan.sweep):
            Waitlist(self._root).add(job, facts.gpus)

    def revive_dispatcher(self) -> None:
        waitlist = Waitlist(self._root)
        if waitlist.has_parked_jobs() and not waitlist.dispatcher.is_held():
            self._spawner.start_dispatcher()

    def status(self, job: Job) -> Status:
        status = job.status()
        if not status.is_active or job.is_waiting_trial():
            return status
        waitlist = _waitlist_of(job)
        moves = job.holds.active() if status.state == State.QUEUED else []
        if not (moves or waitlist.is_parked(job.id)):
            return self._reconcile(job)
        if job.is_asked_to_stop() and not job.plan.sweep:
            return self.declare(job, job.cancelled_while_waiting())
        if moves:
            return status._replace(
                reason=f"it is held while it moves to another host as {moves[0]}"
            )
        if job.accepted_by.is_here and not waitlist.dispatcher.is_held():
            self._spawner.start_dispatcher()
        position = waitlist.position(job.id)
        return status._replace(reason=position.reason) if position else status

    def is_status_stale(self, job: Job) -> bool:
        """Say whether the job is on another host that shares this home and has gone silent."""
        if (job.task.supervisor.last_holder() or job.accepted_by).is_here:
            return False
        waitlist, waiting = _waitlist_of(job), job.sweep if job.is_waiting_trial() else job
        if waiting and waitlist.is_parked(waiting.id):
            return not waitlist.dispatcher.is_held()
        return not (waiting or job).task.supervisor.is_held()

    def details(self, job: Job) -> Json:
        position = self._position(job)
        return {**super().details(job), "place": position and position.place}

    def notice(self, job: Job) -> tuple[object, str] | None:
        if not (position := self._position(job)):
            return None
        place = f"number {position.place} in the queue, " if position.place else ""
        return position, place + position.reason

    def warning(self, job: Job) -> str | None:
        ahead = self._reservation_ahead(job) if job.plan.gpus.number else None
        return "; ".join(filter(None, (super().warning(job), ahead))) or None

    def _reservation_ahead(self, job: Job) -> str | None:
        now = time.time()
        others = [
            r for r in Ledger().snapshot().reservations if r.uid != os.geteuid() and r.start > now
        ]
        if job.plan.time_limit_s or not others:
            return None
        first = min(others, key=lambda reservation: reservation.start)
        lead = format_duration(first.start - now)
        return (
            f"{user_name(first.uid)} has reserved a GPU there in {lead}; "
            "the job has no --time, so it may run into that, and will not be stopped"
        )

    def deliver_request(self, job: Job) -> None:
        super().deliver_request(job)
        self.status(job)
        _waitlist_of(job).wake_dispatcher()

    def declare(self, job: Job, outcome: Outcome) -> Status:
        status = super().declare(job, outcome)
        if not job.task.status().is_active:
            _waitlist_of(job).remove(job.id)
        return status

    def _lock_out_runner(self, job: Job) -> bool:
        """Take the job's lock, since on this kind of host a live runner is never overruled."""
        return job.task.supervisor.take() and job.task.status().is_active

    def _position(self, job: Job) -> Position | None:
        waitlist = _waitlist_of(job)
        return waitlist.position(job.id) if waitlist.is_parked(job.id) else None

    def _reconcile(self, job: Job) -> Status:
        """Restart a lost supervisor, or declare the job lost. Only the job's own host can tell."""
        supervisor, holder = job.task.supervisor, job.task.supervisor.last_holder()
        if not (holder or job.accepted_by).is_here or (holder and holder.is_alive):
            return job.status()
        if not supervisor.generation() and _is_being_started(job):
            return job.status()
        attempt = job.task.last_attempt()
        start = attempt.start()
        if holder and holder.predates_reboot and job.task.status().started:
            lost = job.lost(f"{host_name()} was restarted")
            return self.declare(
                job, Outcome(State.SUCCEEDED, 0) if attempt.has_succeeded() else lost
            )
        is_gone = start and not (start.keeper.is_alive or attempt.processes())
        if is_gone and attempt.exit_code() is None:
            return self.declare(job, job.lost("all its processes are gone, leaving no exit status"))
        generation = supervisor.generation()
        if job.status().is_active and self._spawner.start(job):
            deadline = time.monotonic() + _RESTART_TIMEOUT_S
            while time.monotonic() < deadline and job.status().is_active:
                if supervisor.generation() > generation and attempt.exit_code() is None:
                    break
                time.sleep(0.02)
        return job.status()


def _is_being_started(job: Job) -> bool:
    if job.sweep:
        return abs(time.time() - job.task.path.stat().st_mtime) < _FIRST_SUPERVISOR_S
    return job.accepted_by.is_alive


def _waitlist_of(job: Job) -> Waitlist:
    return Waitlist(job.root, job.accepted_by.machine)
