"""A node's GPUs. The node holds none while it waits, and takes them when every node can."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Collection, Iterable, Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import granting, occupancy
from gpuferry.agent.queue.ledger import Lease, Ledger, QueueEntry
from gpuferry.agent.queue.rule import Grant
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.agent.queue.waitlist import Waitlist, request_for
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.gpu import Report
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_DRIVER_POLL_S = 3


class NodeGpus:
    """GPUs that a scheduler has allocated, which are the node's for as long as it runs."""

    def __init__(self, gpus: Sequence[Json] = ()) -> None:
        self.gpus = list(gpus)

    def obstacle(self, *, in_line: bool) -> str | None:
        """Return why `take` would fail now. With `in_line`, join the host's queue for GPUs."""
        return None

    def take(self, *, with_one_more: bool) -> bool:
        """Take the GPUs, and with `with_one_more` an extra one for the evaluator if it is free."""
        return True

    def require(self, gpus: Sequence[Json]) -> None:
        """Raise unless these GPUs, which were taken for tasks, are still the node's."""

    def keep_only(self, uuids: Collection[str]) -> None:
        """Give back the other GPUs, whose tasks have finished."""

    def give_back(self) -> None:
        return

    def record(self, processes: Iterable[Process]) -> None:
        return


class LeasedGpus(NodeGpus):
    """GPUs of an unmanaged host, leased from its ledger by the same rule as any job's."""

    def __init__(self, job: Job, still_in_use: Sequence[Json]) -> None:
        super().__init__(still_in_use)
        self._job = job
        self._ledger = Ledger()
        self._lock = threading.RLock()
        self._report, self._read_at = Report(), -float(_DRIVER_POLL_S)
        self._ticket = time.time()
        self._entry: QueueEntry | None = None
        self._recorded: set[Process] = set()
        uuids = [gpu["uuid"] for gpu in still_in_use]
        self._lease: Lease | None = self._ledger.publish(self._request(), uuids) if uuids else None

    def obstacle(self, *, in_line: bool) -> str | None:
        with self._lock:
            if self._lease and self._serves_another_attempt():
                return None
            if self._lease:
                self.give_back()
            snapshot = self._snapshot(_DRIVER_POLL_S)
            request = self._request()
            granting.require_enough(request, self._report)
            self._set_queued(request if in_line else None)
            if self._grant(request, snapshot):
                return None
            return occupancy.why_waiting(request, self._report.gpus, snapshot)

    def take(self, *, with_one_more: bool) -> bool:
        with self._lock:
            if not self._lease:
                snapshot, request = self._snapshot(0), self._request()
                larger = request._replace(number=request.number + 1)
                more = with_one_more and self._grant(larger, snapshot)
                if grant := more or self._grant(request, snapshot):
                    self._hold(grant, snapshot)
            return bool(self._lease)

    def require(self, gpus: Sequence[Json]) -> None:
        """Take the GPUs again if the lease has lapsed, as it does when the node is killed."""
        uuids = sorted({gpu["uuid"] for gpu in gpus})
        with self._lock:
            if uuids and not self._lease:
                snapshot = self._snapshot(0)
                request = self._request()._replace(candidates=uuids, number=len(uuids))
                if grant := self._grant(request, snapshot):
                    self._hold(grant, snapshot)
            if not {gpu["uuid"] for gpu in self.gpus}.issuperset(uuids):
                raise FerryError(
                    f"ferry's process on {host_name()} was killed as the job started, "
                    "and another job has taken its GPUs",
                    f"ferry rerun {self._job.plan.topology.job}",
                )

    def keep_only(self, uuids: Collection[str]) -> None:
        with self._lock:
            kept = [gpu for gpu in self.gpus if gpu["uuid"] in uuids]
            if not kept:
                self.give_back()
            elif self._lease and kept != self.gpus:
                smaller = self._ledger.publish(self._request(), [gpu["uuid"] for gpu in kept])
                smaller.record(self._recorded)
                self._lease.release()
                self._lease, self.gpus = smaller, kept
                Waitlist(self._job.root).wake_dispatcher()

    def give_back(self) -> None:
        with self._lock:
            self._set_queued(None)
            if self._lease:
                self._lease.release()
                self._lease, self.gpus, self._recorded = None, [], set()
                Waitlist(self._job.root).wake_dispatcher()

    def record(self, processes: Iterable[Process]) -> None:
        with self._lock, suppress(OSError):
            if self._lease and (found := set(processes)) != self._recorded:
                self._lease.record(found)
                self._recorded = found

    def _serves_another_attempt(self) -> bool:
        self._snapshot(0)
        working = {gpu.uuid for gpu in self._report.gpus if not gpu.fault}
        is_whole = len(self.gpus) >= self._job.plan.gpus.number
        return is_whole and working.issuperset(gpu["uuid"] for gpu in self.gpus)

    def _hold(self, grant: Grant, snapshot: LedgerSnapshot) -> None:
        gpu_states = occupancy.gpu_states(self._report.gpus, snapshot)
        self._lease = granting.take_lease(self._ledger, grant, gpu_states)
        if self._lease:
            self._set_queued(None)
            self.gpus = [gpu.in_brief() for gpu in self._report.gpus if gpu.uuid in grant.gpus]

    def _snapshot(self, oldest_s: float) -> LedgerSnapshot:
        # The ledger is read first, so that the driver shows what a lapsed lease left running.
        snapshot = self._ledger.snapshot()
        if time.monotonic() - self._read_at >= oldest_s:
            self._report, self._read_at = read_gpus(), time.monotonic()
        return snapshot.without(self._entry.name) if self._entry else snapshot

    def _request(self) -> Request:
        plan, request = self._job.plan, request_for(self._job.plan, self._report.gpus)
        on_each = max(plan.topology.workers_per_node // request.number, 1)
        share_mib = request.share_mib and request.share_mib * on_each
        return request._replace(job=plan.topology.job, ticket=self._ticket, share_mib=share_mib)

    def _grant(self, request: Request, snapshot: LedgerSnapshot) -> Grant | None:
        gpu_states = occupancy.gpu_states(self._report.gpus, snapshot)
        queue = granting.own_queue([request], request.ticket)
        return next(iter(granting.own_schedule(snapshot, gpu_states, queue).grants), None)

    def _set_queued(self, request: Request | None) -> None:
        if request:
            self._entry = self._entry or self._ledger.join_queue()
            self._entry.publish(granting.own_queue([request], request.ticket))
        elif self._entry:
            self._entry.release()
            self._entry = None
