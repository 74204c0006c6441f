"""A job on a host without a scheduler, judged by its processes."""

from __future__ import annotations

import os
import time

from gpuferry.agent.custody import Custody
from gpuferry.agent.errors import DISK_FULL
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.jobs import Job, Outcome, State
from gpuferry.agent.launcher import Starter
from gpuferry.agent.naming import host_name
from gpuferry.agent.quantities import format_duration
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.sharing.ledger import Ledger, user_name
from gpuferry.agent.sharing.waitlist import Standing, Waitlist

_REVIVAL_S = 2
_FIRST_SUPERVISOR_S = 5  # for a trial, between leaving its sweep and being taken up


class HostCustody(Custody):
    def __init__(self, root: Root, starter: Starter) -> None:
        super().__init__(starter)
        self._root = root

    def admit(self, job: Job, facts: HostFacts) -> None:
        """Its ticket is from now, however long it takes to get ready."""
        is_new = not job.task.supervisor.generation()
        if is_new and (job.plan.gpus.number or job.plan.sweep):
            Waitlist(self._root).enlist(job, facts.gpus)

    def revive_dispatcher(self) -> None:
        waitlist = Waitlist(self._root)
        if waitlist.has_parked_jobs() and not waitlist.dispatcher.is_held():
            self._starter.start_dispatcher()

    def state(self, job: Job) -> State:
        state = job.state()
        if not state.is_active or job.is_waiting_trial():
            return state
        waitlist = _waitlist_of(job)
        moves = job.holds() if state.state == "queued" else []
        if not (moves or waitlist.is_parked(job.id)):
            return self._mend(job)
        if job.firmest_request() and not job.plan.sweep:
            return self.declare(job, job.cancelled_while_waiting())
        if moves:
            return state._replace(reason=f"it is held while it moves to another host as {moves[0]}")
        if job.accepted_by.is_here and not waitlist.dispatcher.is_held():
            self._starter.start_dispatcher()
        standing = waitlist.standing(job.id)
        return state._replace(reason=standing.reason) if standing else state

    def is_unheard_of(self, job: Job) -> bool:
        """Its host, which is another that shares this home, has gone silent."""
        if (job.task.supervisor.last_holder() or job.accepted_by).is_here:
            return False
        waitlist, waiting = _waitlist_of(job), job.sweep if job.is_waiting_trial() else job
        if waiting and waitlist.is_parked(waiting.id):
            return not waitlist.dispatcher.is_held()
        return not (waiting or job).task.supervisor.is_held()

    def details(self, job: Job) -> Json:
        standing = self._standing(job)
        return {**super().details(job), "place": standing and standing.place}

    def remark(self, job: Job) -> tuple[object, str] | None:
        if not (standing := self._standing(job)):
            return None
        place = f"number {standing.place} in the queue, " if standing.place else ""
        return standing, place + standing.reason

    def warning(self, job: Job) -> str | None:
        ahead = self._reservation_ahead(job) if job.plan.gpus.number else None
        return "; ".join(filter(None, (super().warning(job), ahead))) or None

    def _reservation_ahead(self, job: Job) -> str | None:
        now = time.time()
        others = [
            r for r in Ledger().board().reservations if r.uid != os.geteuid() and r.start > now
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
        self.state(job)
        _waitlist_of(job).wake_dispatcher()

    def declare(self, job: Job, outcome: Outcome) -> State:
        """End a job that has no steward."""
        job.task.drop_ballast()
        try:
            if job.task.supervisor.take() and job.task.state().is_active:
                job.finish(outcome)
                _waitlist_of(job).remove(job.id)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            return job.state_after(outcome)
        return job.task.state()

    def _standing(self, job: Job) -> Standing | None:
        waitlist = _waitlist_of(job)
        return waitlist.standing(job.id) if waitlist.is_parked(job.id) else None

    def _mend(self, job: Job) -> State:
        """Only its own host can tell that a job's supervisor is gone."""
        supervisor, holder = job.task.supervisor, job.task.supervisor.last_holder()
        if not (holder or job.accepted_by).is_here or (holder and holder.is_alive):
            return job.state()
        if not supervisor.generation() and _is_being_started(job):
            return job.state()
        attempt = job.task.last_attempt()
        start = attempt.start()
        if holder and holder.predates_reboot and job.task.state().started:
            lost = job.lost(f"{host_name()} was restarted")
            return self.declare(job, Outcome("succeeded", 0) if attempt.has_succeeded() else lost)
        is_gone = start and not (start.keeper.is_alive or attempt.processes())
        if is_gone and attempt.exit_code() is None:
            return self.declare(job, job.lost("all its processes are gone, leaving no exit status"))
        generation = supervisor.generation()
        if job.state().is_active and self._starter.start(job):
            deadline = time.monotonic() + _REVIVAL_S
            while time.monotonic() < deadline and job.state().is_active:
                if supervisor.generation() > generation and attempt.exit_code() is None:
                    break
                time.sleep(0.02)
        return job.state()


def _is_being_started(job: Job) -> bool:
    if job.sweep:
        return abs(time.time() - job.task.path.stat().st_mtime) < _FIRST_SUPERVISOR_S
    return job.accepted_by.is_alive


def _waitlist_of(job: Job) -> Waitlist:
    return Waitlist(job.root, job.accepted_by.machine)
