"""The dispatcher, which starts a user's queued jobs on a host as GPUs come free.

There is one for each user and host, for as long as a job of theirs is parked. It publishes the
user's queue in the ledger, and starts a supervisor for whatever the rule grants. It keeps no state
that matters, so one that is killed is simply started again.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from functools import partial
from itertools import islice
from typing import Sequence

from gpuferry.agent.gpus.reading import Reading
from gpuferry.agent.queue import granting, occupancy, rule
from gpuferry.agent.queue.ledger import MAX_COPIES, SILENCE_S, Lease, Ledger, QueueEntry
from gpuferry.agent.queue.rule import GpuState, Grant
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request, UserQueue
from gpuferry.agent.queue.waitlist import PARKED, Position, Waitlist
from gpuferry.agent.run import runner
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import DirectSpawner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watchdog import FirstRun
from gpuferry.agent.schedulers.host.allocation import HostAllocation
from gpuferry.agent.schedulers.host.controller import HostJobController
from gpuferry.agent.store import endings
from gpuferry.agent.store.jobs import UNDERSTOOD, Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.gpu import Gpu, Report
from gpuferry.core.model.state import Outcome, State, Status
from gpuferry.core.system import files, processes
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup

_LEDGER_POLL_S = 0.03  # short, since the ledger is on local disk
# The waitlist may be on a file server, so it is read rarely. Processes on this host also send a
# signal when they change it.
_WAITLIST_POLL_S = 1
# The driver is polled too, since the ledger shows neither work that was started without ferry nor a
# process that is slow to free its GPU.
_SHORTEST_DRIVER_POLL_S, _LONGEST_DRIVER_POLL_S = 0.1, 3
_FAULT_TIMEOUT_S = 60


def dispatch(root: Root, spawner: DirectSpawner) -> None:
    waitlist, wakeup = Waitlist(root), Wakeup(signal.SIGUSR1, signal.SIGCHLD, signal.SIGHUP)
    # Check again after releasing the lock: a job parked just then counted on this process.
    while waitlist.has_parked_jobs() and waitlist.dispatcher.take(understands=[*UNDERSTOOD]):
        processes.set_name("ferry-dispatch")
        _Dispatcher(root, spawner, waitlist, wakeup).run()
        waitlist.dispatcher.release()


def _supervise_granted(
    root: Root, job_id: str, spawner: DirectSpawner, lease: Lease, gpus: list[Gpu]
) -> None:
    job = Job.open(root, job_id)
    new_allocation = partial(HostAllocation, spawner=spawner, granted=(lease, gpus))
    runner.serve(job, lambda wakeup: Supervisor(job, wakeup, new_allocation))


class _Dispatcher:
    def __init__(
        self, root: Root, spawner: DirectSpawner, waitlist: Waitlist, wakeup: Wakeup
    ) -> None:
        self._root = root
        self._waitlist = waitlist
        self._wakeup = wakeup
        self._ledger = Ledger()
        self._spawner = spawner
        self._controller = HostJobController(root, self._spawner)
        self._feeders: dict[str, _TrialFeeder] = {}
        self._entry: QueueEntry | None = None
        self._published: object = None
        self._since = time.time()
        self._favoured: dict[str, float] = {}  # by job: when the rule began to favour it
        self._held_until: dict[str, float] = {}
        self._report = Report()
        self._driver_poll_s = _SHORTEST_DRIVER_POLL_S
        self._read_at = self._listed_at = self._beat_at = 0.0
        self._positions: dict[str, Position] = {}
        self._short_since: dict[str, float] = {}

    def run(self) -> None:
        requests: list[Request] = []
        preparing: list[Request] = []
        last_snapshot, is_woken = LedgerSnapshot(), True
        while True:
            is_due = time.monotonic() - self._listed_at > _WAITLIST_POLL_S
            if is_woken or is_due:
                self._beat()
                processes.reap_children()
                if not self._waitlist.has_parked_jobs():
                    break
                requests, self._listed_at = self._scan_waitlist(), time.monotonic()
                preparing = self._being_prepared()
            snapshot = self._snapshot()
            if ended := [lease for lease in last_snapshot.leases if lease not in snapshot.leases]:
                self._read_at, self._driver_poll_s = 0, _SHORTEST_DRIVER_POLL_S
                if any(lease.uid == os.geteuid() for lease in ended):
                    self._since = time.time()
            has_changed = is_woken or is_due or snapshot != last_snapshot or self._is_reading_due()
            has_started = has_changed and self._schedule(requests, preparing, snapshot)
            last_snapshot = snapshot
            is_woken = has_started or self._wakeup.is_signalled_within(_LEDGER_POLL_S)
        if self._entry:
            self._entry.release()

    def _scan_waitlist(self) -> list[Request]:
        """Update the sweeps, start trials that need no GPU, and return the requests for GPUs."""
        requests = []
        for request in self._waitlist.requests(PARKED):
            if request.job not in self._feeders and request.job not in self._positions:
                job = self._active_job(request.job)
                if job and job.plan.sweep:
                    self._feeders[request.job] = _TrialFeeder(job, self._controller)
            if feeder := self._feeders.get(request.job):
                feeder.update()
                request = request._replace(copies=feeder.room)
                if feeder.is_done:
                    self._waitlist.remove(request.job)
                    del self._feeders[request.job]
                elif not request.number:
                    for trial in filter(None, (feeder.next_trial() for _ in range(request.copies))):
                        self._spawner.start(trial, again=True)
            is_held = time.monotonic() <= self._held_until.get(request.job, 0)
            if request.number and request.copies and not is_held:
                requests.append(request)
        return requests

    def _being_prepared(self) -> list[Request]:
        """Return the requests of jobs still being prepared.

        Those that have a lease already are left out, since they would block other jobs.
        """
        leased = {lease.job for lease in self._snapshot().leases if lease.uid == os.geteuid()}
        requests = granting.being_prepared(self._root, self._waitlist)
        return [request for request in requests if request.job not in leased]

    def _schedule(
        self, ready: Sequence[Request], preparing: Sequence[Request], snapshot: LedgerSnapshot
    ) -> bool:
        """Start the jobs that the rule grants. Return True if the waitlist must be read again."""
        if not ready:
            self._publish(self._own_queue([]))
            return False
        grants, gpu_states = self._decide(ready, preparing, snapshot)
        if grants or self._is_reading_due():
            # The driver is read after the ledger, to show what a lapsed lease left running.
            self._read_driver()
            later = self._snapshot()
            ended = [lease for lease in snapshot.leases if lease not in later.leases]
            snapshot = later._replace(leases=[*later.leases, *ended])
            grants, gpu_states = self._decide(ready, preparing, snapshot)
        if [grant for grant in grants if self._start(grant, gpu_states)]:
            return True
        if grants:  # back off at random, so that two rivals that both withdrew do not collide again
            time.sleep(os.urandom(1)[0] / 255 * _LEDGER_POLL_S)
        self._fail_those_without_gpus(ready, gpu_states)
        self._write_positions(ready, snapshot, gpu_states)
        return False

    def _decide(
        self, ready: Sequence[Request], preparing: Sequence[Request], snapshot: LedgerSnapshot
    ) -> tuple[list[Grant], list[GpuState]]:
        gpu_states = occupancy.gpu_states(self._report.gpus, snapshot)
        requests = granting.eligible(ready, preparing, snapshot, gpu_states)
        grants, favoured = granting.own_schedule(snapshot, gpu_states, self._own_queue(requests))
        known = {r.job: self._favoured[r.job] for r in requests if r.job in self._favoured}
        self._favoured = {**{job_id: time.time() for _, job_id in favoured}, **known}
        self._publish(self._own_queue(requests))
        return grants, gpu_states

    def _own_queue(self, requests: Sequence[Request]) -> UserQueue:
        return granting.own_queue(requests, self._since, min(self._favoured.values(), default=None))

    def _start(self, grant: Grant, gpu_states: Sequence[GpuState]) -> bool:
        """Lease the granted GPUs and start a supervisor. Return False if a rival was quicker."""
        feeder = self._feeders.get(grant.request.job)
        job = feeder.peek() if feeder else self._active_job(grant.request.job)
        if not job:
            return True
        if not feeder and (job.task.supervisor.is_held() or job.holds.active()):
            self._held_until[job.id] = time.monotonic() + 1  # it is being moved to another host
            return True
        named = grant._replace(request=grant.request._replace(job=job.id))
        if not (lease := granting.take_lease(self._ledger, named, gpu_states)):
            return False
        if feeder:
            feeder.next_trial()
        self._waitlist.unpark(job.id)
        self._favoured.pop(grant.request.job, None)
        gpus = [gpu for gpu in self._report.gpus if gpu.uuid in grant.gpus]
        supervise = partial(_supervise_granted, self._root, job.id, self._spawner, lease, gpus)
        self._spawner.start_holding(job, FirstRun(supervise, lease.lock))
        os.close(lease.lock)
        self._since = time.time()
        return True

    def _active_job(self, job_id: str) -> Job | None:
        """Return the job if it still has to run, and otherwise drop it from the waitlist."""
        try:
            if (job := Job.open(self._root, job_id)).status().is_active:
                return job
        except FerryError:
            pass
        self._waitlist.remove(job_id)
        return None

    def _snapshot(self) -> LedgerSnapshot:
        """Read the ledger, leaving out this dispatcher's own queue."""
        snapshot = self._ledger.snapshot()
        return snapshot.without(self._entry.name) if self._entry else snapshot

    def _publish(self, queue: UserQueue) -> None:
        if self._entry and not self._entry.exists():  # something has deleted the ledger's files
            self._entry.release()
            self._entry, self._published = None, None
        if self._published != queue and (queue.requests or self._entry):
            self._entry = self._entry or self._ledger.join_queue()
            self._entry.publish(queue)
            self._published = queue

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at > SILENCE_S / 8:
            self._beat_at = time.monotonic()
            self._waitlist.dispatcher.beat()
            if self._entry:
                self._entry.beat()

    def _is_reading_due(self) -> bool:
        return time.monotonic() - self._read_at > self._driver_poll_s

    def _read_driver(self) -> None:
        self._report = granting.await_report(Reading(), self._beat)
        self._read_at = time.monotonic()
        self._driver_poll_s = min(self._driver_poll_s * 3, _LONGEST_DRIVER_POLL_S)

    def _fail_those_without_gpus(
        self, requests: Sequence[Request], gpu_states: Sequence[GpuState]
    ) -> None:
        working, now = {gpu.uuid for gpu in gpu_states}, time.monotonic()
        short = [r.job for r in requests if len(working.intersection(r.candidates)) < r.number]
        self._short_since = {job_id: self._short_since.get(job_id, now) for job_id in short}
        problem = self._report.fault or "too few of them can be used"
        failure = Outcome(State.FAILED, None, f"the GPUs of {host_name()} have failed: {problem}")
        for job_id, since in self._short_since.items():
            if now - since > _FAULT_TIMEOUT_S and (job := self._active_job(job_id)):
                feeder = self._feeders.get(job_id)
                for failed in iter(feeder.next_trial, None) if feeder else [job]:
                    self._controller.declare(failed, failure)

    def _write_positions(
        self, requests: Sequence[Request], snapshot: LedgerSnapshot, gpu_states: Sequence[GpuState]
    ) -> None:
        places: dict[str, int] = {}
        order = rule.start_order(snapshot.with_queue(self._own_queue(requests)), gpu_states)
        for place, (uid, request) in enumerate(islice(order, MAX_COPIES), 1):
            if uid == os.geteuid():
                places.setdefault(request.job, place)
                if len(places) == len(requests):
                    break
        reasons: dict[str, str] = {}
        positions = {}
        for request in requests:
            kind = repr(request._replace(job="", ticket=0, copies=1))
            if kind not in reasons:
                reasons[kind] = occupancy.why_waiting(request, self._report.gpus, snapshot)
                if self._report.fault:
                    reasons[kind] = f"waiting for the GPUs to recover: {self._report.fault}"
            positions[request.job] = Position(places.get(request.job), reasons[kind])
        if positions != self._positions:
            self._positions = positions
            self._waitlist.write_positions(positions)


class _TrialFeeder:
    """Hands out a sweep's trials in order, no more at once than the sweep allows."""

    def __init__(self, sweep: Job, controller: JobController) -> None:
        self._sweep = sweep
        self._controller = controller
        # Trials that need no GPU are limited to one for each processor.
        natural_limit = None if sweep.plan.gpus.number else len(os.sched_getaffinity(0))
        table = sweep.plan.trial_table
        self._limit = table.own_parallel or table.max_parallel or natural_limit
        trials = sweep.trials()
        self._started = [trial for trial in trials if trial.task.has_status()]
        self._waiting = deque(trial for trial in trials if not trial.task.has_status())
        self.is_done = False

    def update(self) -> None:
        """Restart lost supervisors of trials, and conclude the sweep once all trials have ended."""
        self._started = [
            trial for trial in self._started if self._controller.status(trial).is_active
        ]
        if not self._sweep.exists() or self._sweep.is_asked_to_stop():
            self._waiting.clear()
        if not (self.peek() or self._started):
            self.is_done = True
            endings.conclude_sweep(self._sweep)

    @property
    def room(self) -> int:
        """The number of trials that may start now."""
        if self._limit is None:
            return len(self._waiting)
        return max(min(len(self._waiting), self._limit - len(self._started)), 0)

    def peek(self) -> Job | None:
        while self._waiting and not self._waiting[0].status().is_active:  # cancelled individually
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None

    def next_trial(self) -> Job | None:
        """Turn the next waiting trial into an ordinary job, for which a supervisor must start."""
        if trial := self.peek():
            files.private_folder(trial.task.path)
            trial.task.write_status(Status())
            self._started.append(self._waiting.popleft())
        return trial
