"""The supervisor on a host without a scheduler. It takes free GPUs, or parks the job and ends."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from gpuferry.agent.env.environments import Environment
from gpuferry.agent.queue import granting, occupancy, rule
from gpuferry.agent.queue.ledger import Lease, Ledger
from gpuferry.agent.queue.snapshot import Request
from gpuferry.agent.queue.waitlist import Waitlist
from gpuferry.agent.run import launch
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.store import prefetch
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.wakeup import Wakeup


class _Parked(BaseException):
    """The job waits, and needs no process for that."""


class HostSupervisor(Supervisor):
    def __init__(
        self,
        job: Job,
        wakeup: Wakeup,
        spawner: Spawner,
        granted: tuple[Lease, list[Gpu]] | None = None,
    ) -> None:
        super().__init__(job, wakeup)
        self._spawner = spawner
        self._waitlist = Waitlist(job.root)
        self._waitlist.unpark(job.id)
        self._lease: Lease | None = None
        self._look: granting.Look | None = None
        self._is_parked = False
        job.restore_variables()
        if granted:
            self._hold(*granted)

    def run(self) -> None:
        try:
            super().run()
        except _Parked:
            self._is_parked = True

    def leave(self) -> None:
        super().leave()
        if self._is_parked:
            self._waitlist.dismiss_older_dispatcher(self._job)
            self._waitlist.park(self._job.id)
        if not self._waitlist.wake_dispatcher() and self._waitlist.has_parked_jobs():
            self._spawner.start_dispatcher()

    def _prepare(self) -> Environment:
        """Meanwhile the driver can be answering."""
        plan = self._job.plan
        if plan.gpus.number and not (self._lease or self._is_distributed or plan.sweep):
            self._look = granting.Look()
        return super()._prepare()

    def _take_gpus(self) -> None:
        plan = self._job.plan
        if self._lease and self._attempt.number > 1 and self._meets_reservation():
            self._give_back()
        if self._lease or self._is_distributed or not (plan.gpus.number or plan.sweep):
            return
        want = self._waitlist.want_of(self._job.id)
        if plan.sweep and want:
            self._park(None)
        look = self._look.renewed() if self._look else granting.Look()
        self._look = None
        board, report = look.board, granting.await_report(look.reading, lambda: self._pause(0))
        want = want or self._waitlist.enlist(self._job, report.gpus)
        granting.require_enough(want, report)
        if plan.sweep:
            self._park(None)
        if lease := granting.take_at_once(self._job.root, self._waitlist, want, board, report.gpus):
            self._hold(lease, [gpu for gpu in report.gpus if gpu.uuid in lease.gpus])
        else:
            self._park(occupancy.why_waiting(want, report.gpus, board))

    def _hold(self, lease: Lease, gpus: list[Gpu]) -> None:
        self._lease = lease
        self._waitlist.remove(self._job.id)
        if self._attempt.start():
            return
        self._update(gpus=[gpu.in_brief() for gpu in gpus])
        self._note("using " + ", ".join(f"GPU {gpu.id} ({gpu.name})" for gpu in gpus))

    def _meets_reservation(self) -> bool:
        assert self._lease
        board, limit_s = Ledger().board(), self._job.plan.time_limit_s
        return any(
            rule.reservation_in_the_way(board, uuid, os.geteuid(), limit_s, time.time())
            for uuid in self._lease.gpus
        )

    def _park(self, reason: str | None) -> None:
        self._job.keep_variables()
        self._update(state=State.QUEUED, reason=reason, gpus=[])
        raise _Parked

    def _give_back(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None
            self._waitlist.wake_dispatcher()

    def _gpu_variables(self) -> dict[str, str]:
        return launch.for_gpus(self._status.gpus, self._job.plan)

    def _inherited(self) -> list[int]:
        """With the lock, the job keeps its lease even if all of ferry is killed as it starts."""
        return [self._lease.lock] if self._lease else []

    def _after_start(self) -> None:
        if self._is_distributed:  # whose nodes are making their working copies now
            return
        with suppress(OSError):
            prefetch.make_in_background(self._job)

    def _adopt(self) -> Outcome:
        if self._status.gpus and self._attempt.processes() and not self._lease:
            # Its processes are on these GPUs already, so there is nothing to contend for.
            uuids, plan = [gpu["uuid"] for gpu in self._status.gpus], self._job.plan
            want = Request(plan.id, plan.submitted, uuids, len(uuids), plan.gpus.share_mib)
            self._lease = Ledger().publish(want, uuids)
        return super()._adopt()

    def _new_watch(self, streams: Streams | None) -> Watch:
        return Watch(
            self._job,
            self._attempt,
            self._wakeup,
            self._lease.record if self._lease else None,
            streams,
        )

    def _finish(self, outcome: Outcome) -> None:
        if self._look:
            self._look.reading.abandon()
        self._give_back()
        self._waitlist.remove(self._job.id)
        super()._finish(outcome)
