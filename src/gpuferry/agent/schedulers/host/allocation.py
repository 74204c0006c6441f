"""A job's GPUs on an unmanaged host: a lease in the ledger, or else a place in the queue."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import NoReturn

from gpuferry.agent.queue import granting, occupancy, rule
from gpuferry.agent.queue.ledger import Lease, Ledger
from gpuferry.agent.queue.snapshot import Request
from gpuferry.agent.queue.waitlist import Waitlist
from gpuferry.agent.run.allocation import Allocation, Deferred
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store import working_copy
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import records
from gpuferry.core.system.processes import Process

_FIRST_REMINDER_S = 1  # most jobs start sooner, and so never ask their nodes to stay


class HostAllocation(Allocation):
    """Takes free GPUs at once, or parks the job for the dispatcher, which grants them later."""

    def __init__(
        self, runner: JobRunner, spawner: Spawner, granted: tuple[Lease, list[Gpu]] | None = None
    ) -> None:
        super().__init__(runner)
        self._spawner = spawner
        self._waitlist = Waitlist(self._job.root)
        self._waitlist.unpark(self._job.id)
        self._lease: Lease | None = None
        self._observation: granting.Observation | None = None
        self._is_parked = False
        self._remind_nodes_at = time.monotonic() + _FIRST_REMINDER_S
        _restore_variables(self._job)
        if granted:
            self._hold(*granted)

    def check(self) -> None:
        """Keep a distributed job's nodes from giving up while it builds, or waits for a step."""
        if self._is_distributed and time.monotonic() > self._remind_nodes_at:
            from gpuferry.agent.distributed.membership import REMINDING_S, keep_nodes

            keep_nodes(self._job)
            self._remind_nodes_at = time.monotonic() + REMINDING_S

    def prepare(self) -> None:
        """Start reading the GPUs, so that the driver answers while the working copy is made."""
        plan = self._job.plan
        if plan.gpus.number and not (self._lease or self._is_distributed or plan.sweep):
            self._observation = granting.Observation()

    def acquire(self) -> None:
        plan = self._job.plan
        if self._lease and self._runner.attempt.number > 1 and self._meets_reservation(self._lease):
            self._give_back()
        if self._lease or self._is_distributed or not (plan.gpus.number or plan.sweep):
            return
        request = self._waitlist.request_of(self._job.id)
        if plan.sweep and request:
            self._park(None)
        observation = self._observation.renewed() if self._observation else granting.Observation()
        self._observation = None
        snapshot = observation.snapshot
        report = granting.await_report(observation.reading, lambda: self._runner.pause(0))
        request = request or self._waitlist.add(self._job, report.gpus)
        granting.require_enough(request, report)
        if plan.sweep:
            self._park(None)
        root = self._job.root
        if lease := granting.take_at_once(root, self._waitlist, request, snapshot, report.gpus):
            self._hold(lease, [gpu for gpu in report.gpus if gpu.uuid in lease.gpus])
        else:
            self._park(occupancy.why_waiting(request, report.gpus, snapshot))

    def complete(self, command: Launch) -> Launch:
        """Pass on the lease's lock, so that the job keeps its GPUs if all of ferry is killed."""
        return command._replace(inherited=[self._lease.lock] if self._lease else [])

    def on_running(self, *, is_adopted: bool) -> None:
        if is_adopted:
            self._renew_lease()
        elif not self._is_distributed:  # a distributed job's nodes are busy making their copies
            with suppress(OSError):
                working_copy.prefetch_in_background(self._job)

    def on_processes(self, processes: set[Process]) -> None:
        if self._lease:
            self._lease.record(processes)

    def release(self, outcome: Outcome) -> Outcome:
        if self._is_distributed:
            from gpuferry.agent.distributed.membership import dismiss_nodes

            dismiss_nodes(self._job)
        if self._observation:
            self._observation.reading.abandon()
        self._give_back()
        self._waitlist.remove(self._job.id)
        return outcome

    def after_leaving(self) -> None:
        if self._is_parked:
            self._waitlist.stop_older_dispatcher(self._job)
            self._waitlist.park(self._job.id)
        if not self._waitlist.wake_dispatcher() and self._waitlist.has_parked_jobs():
            self._spawner.start_dispatcher()

    def _hold(self, lease: Lease, gpus: list[Gpu]) -> None:
        self._lease = lease
        self._waitlist.remove(self._job.id)
        if not self._runner.attempt.start():
            self._runner.update(gpus=[gpu.in_brief() for gpu in gpus])
            self._runner.note("using " + ", ".join(f"GPU {gpu.id} ({gpu.name})" for gpu in gpus))

    def _renew_lease(self) -> None:
        """Lease the GPUs that an adopted attempt already uses, without queueing for them."""
        uuids, plan = [gpu["uuid"] for gpu in self._runner.status.gpus], self._job.plan
        if uuids and not self._lease and self._runner.attempt.processes():
            request = Request(plan.id, plan.submitted, uuids, len(uuids), plan.gpus.share_mib)
            self._lease = Ledger().publish(request, uuids)

    def _meets_reservation(self, lease: Lease) -> bool:
        snapshot, limit_s = Ledger().snapshot(), self._job.plan.time_limit_s
        return any(
            rule.reservation_in_the_way(snapshot, uuid, os.geteuid(), limit_s, time.time())
            for uuid in lease.gpus
        )

    def _park(self, reason: str | None) -> NoReturn:
        if not self._job.sweep:  # a trial uses its sweep's saved variables
            _keep_variables(self._job)
        self._runner.update(state=State.QUEUED, reason=reason, gpus=[])
        self._is_parked = True
        raise Deferred

    def _give_back(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None
            self._waitlist.wake_dispatcher()


def _keep_variables(job: Job) -> None:
    """Save this process's variables for the supervisor that later starts the parked job."""
    secrets = job.secrets.variables()
    values = {name: value for name, value in os.environ.items() if name not in secrets}
    records.write(job.variables_file, {"values": values})


def _restore_variables(job: Job) -> None:
    if record := records.read((job.sweep or job).variables_file):
        os.environ.clear()
        os.environ.update(record["values"])
