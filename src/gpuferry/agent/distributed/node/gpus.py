"""A node's GPUs. It waits for them empty-handed, and takes them when all nodes can."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Iterable, Sequence

from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.queue import granting, occupancy
from gpuferry.agent.queue.ledger import Lease, Ledger, PlaceInLine
from gpuferry.agent.queue.rule import Grant
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.agent.queue.waitlist import Waitlist, want_for
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.gpu import Report
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json

_DRIVER_POLL_S = 3


class NodeGpus:
    """Those that a scheduler has given, which are the node's for as long as it runs."""

    def __init__(self, gpus: Sequence[Json] = ()) -> None:
        self.gpus = list(gpus)

    def obstacle(self, *, in_line: bool) -> str | None:
        """Why `take` would fail now. In line, it has its turn, and GPUs are kept for it."""
        return None

    def take(self, *, with_one_more: bool) -> bool:
        """The one more is taken only if it is free too."""
        return True

    def give_back(self) -> None:
        return

    def record(self, processes: Iterable[Process]) -> None:
        return


class LeasedGpus(NodeGpus):
    """On a host without a scheduler, by the same rule as any job's."""

    def __init__(self, job: Job, still_in_use: Sequence[Json]) -> None:
        super().__init__(still_in_use)
        self._job = job
        self._ledger = Ledger()
        self._lock = threading.RLock()
        self._report, self._read_at = Report(), -float(_DRIVER_POLL_S)
        self._ticket = time.time()
        self._place: PlaceInLine | None = None
        self._recorded: set[Process] = set()
        uuids = [gpu["uuid"] for gpu in still_in_use]
        self._lease: Lease | None = self._ledger.publish(self._want(), uuids) if uuids else None

    def obstacle(self, *, in_line: bool) -> str | None:
        with self._lock:
            if self._lease and self._still_work():
                return None
            if self._lease:
                self.give_back()
            board = self._look(_DRIVER_POLL_S)
            want = self._want()
            granting.require_enough(want, self._report)
            self._stand_in_line(want if in_line else None)
            if self._grant(want, board):
                return None
            return occupancy.why_waiting(want, self._report.gpus, board)

    def take(self, *, with_one_more: bool) -> bool:
        with self._lock:
            if not self._lease:
                board, want = self._look(0), self._want()
                more = with_one_more and self._grant(want._replace(number=want.number + 1), board)
                if grant := more or self._grant(want, board):
                    self._hold(grant, board)
            return bool(self._lease)

    def give_back(self) -> None:
        with self._lock:
            self._stand_in_line(None)
            if self._lease:
                self._lease.release()
                self._lease, self.gpus, self._recorded = None, [], set()
                Waitlist(self._job.root).wake_dispatcher()

    def record(self, processes: Iterable[Process]) -> None:
        with self._lock, suppress(OSError):
            if self._lease and (found := set(processes)) != self._recorded:
                self._lease.record(found)
                self._recorded = found

    def _still_work(self) -> bool:
        self._look(0)
        working = {gpu.uuid for gpu in self._report.gpus if not gpu.fault}
        return working.issuperset(gpu["uuid"] for gpu in self.gpus)

    def _hold(self, grant: Grant, board: LedgerSnapshot) -> None:
        self._lease = granting.lease(self._ledger, grant, occupancy.cards(self._report.gpus, board))
        if self._lease:
            self._stand_in_line(None)
            self.gpus = [gpu.in_brief() for gpu in self._report.gpus if gpu.uuid in grant.gpus]

    def _look(self, oldest_s: float) -> LedgerSnapshot:
        board = self._ledger.board()  # before the driver, which then shows what a lease left behind
        if time.monotonic() - self._read_at >= oldest_s:
            self._report, self._read_at = read_gpus(), time.monotonic()
        return board.without(self._place.name) if self._place else board

    def _want(self) -> Request:
        plan, want = self._job.plan, want_for(self._job, self._report.gpus)
        on_each = max(plan.topology.workers_per_node // want.number, 1)
        share_mib = want.share_mib and want.share_mib * on_each
        return want._replace(job=plan.topology.job, ticket=self._ticket, share_mib=share_mib)

    def _grant(self, want: Request, board: LedgerSnapshot) -> Grant | None:
        cards, waiter = (
            occupancy.cards(self._report.gpus, board),
            granting.as_waiter([want], want.ticket),
        )
        return next(iter(granting.own_part(board, cards, waiter).grants), None)

    def _stand_in_line(self, want: Request | None) -> None:
        if want:
            self._place = self._place or self._ledger.join_line()
            self._place.show(granting.as_waiter([want], want.ticket))
        elif self._place:
            self._place.release()
            self._place = None
