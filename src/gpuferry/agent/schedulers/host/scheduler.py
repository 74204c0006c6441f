"""The scheduler of an unmanaged host: ferry's own queue, which the host's users share."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from gpuferry.agent.env import environments
from gpuferry.agent.queue.waitlist import Waitlist, request_for
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.base import Scheduler
from gpuferry.agent.schedulers.host.controller import HostJobController
from gpuferry.agent.store.data_sets import has_view
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.state import State
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import Wakeup


class Host(Scheduler):
    controller: HostJobController

    def __init__(self, root: Root, spawner: Spawner) -> None:
        super().__init__(root, spawner)
        self.controller = HostJobController(root, spawner)
        self._facts: Json | None = None
        self._gathering = threading.Lock()

    def runner(self, job: Job, wakeup: Wakeup) -> JobRunner:
        if job.plan.is_node:
            from gpuferry.agent.distributed.node.runner import NodeRunner

            return NodeRunner(job, wakeup)
        from gpuferry.agent.run.supervisor import Supervisor
        from gpuferry.agent.schedulers.host.allocation import HostAllocation

        return Supervisor(job, wakeup, lambda runner: HostAllocation(runner, self._spawner))

    def on_facts(self, _: Channel) -> Json:
        with self._gathering:
            self._facts = self._facts or records.to_json(node_facts.gather())
            return self._facts

    def on_gpus(self, _: Channel, ignored: list[str]) -> list[Json]:
        from gpuferry.agent.queue.occupancy import overview

        return overview(ignored)

    def on_queue(self, _: Channel) -> list[Json]:
        from gpuferry.agent.queue.occupancy import waiting_jobs

        return waiting_jobs()

    def on_reserve(self, _: Channel, **request: Any) -> Json:
        from gpuferry.agent.queue import reservations

        return reservations.reserve(**request)

    def on_reservations(self, _: Channel, ignored: list[str]) -> list[Json]:
        from gpuferry.agent.queue import reservations

        return reservations.listing(ignored)

    def on_release(self, _: Channel, reservation: str) -> None:
        from gpuferry.agent.queue import reservations

        reservations.release(reservation)

    # The remaining calls serve a pool, whose client picks a host and moves queued jobs.

    def on_outlook(self, _: Channel, plan: Json) -> Json:
        """Say how long the job would wait here, and whether its environment and data are here."""
        from gpuferry.agent.gpus.reading import read_gpus
        from gpuferry.agent.queue import granting
        from gpuferry.agent.queue.ledger import Ledger

        job = Plan.from_json(plan)
        snapshot, gpus = Ledger().snapshot(), read_gpus().gpus if job.gpus.number else ()
        request = request_for(job, gpus)
        known = environments.resolved(self._root, job.stack) if job.stack.uv else None
        return {
            **granting.outlook(Waitlist(self._root), request, snapshot, gpus),
            "has_environment": not job.stack.uv or bool(known and environments.is_built(known)),
            "has_data": all(has_view(self._root, digest) for digest in job.cargo.data.values()),
        }

    def on_hold(self, _: Channel, job: str, successor: str) -> bool:
        """Keep a queued job from starting while it moves. Return False if it is too late."""
        found = Job.open(self._root, job)
        if successor in found.holds.active():
            return True
        if found.pipeline.is_awaited():
            return False
        if not (Waitlist(self._root).is_parked(found.id) and found.task.supervisor.take()):
            return False
        try:
            if found.task.status().state == State.QUEUED and not found.task.status().started:
                found.holds.place(successor)
        finally:
            found.task.supervisor.release()
        return successor in found.holds.active()

    def on_end_move(self, _: Channel, job: str, successor: str, has_moved: bool) -> None:
        """Discard a held job that another host now has, or else let it wait here again."""
        try:
            found, waitlist = Job.open(self._root, job), Waitlist(self._root)
        except NoSuchJob:
            return
        if has_moved:
            waitlist.remove(found.id)
            found.discard()
        else:
            found.holds.release(successor)
            self.controller.status(found)  # asking restarts the job's dispatcher or supervisor
        waitlist.wake_dispatcher()

    def on_has_arrived(self, _: Channel, job: str) -> bool:
        """Say whether a job that was moved here has been accepted. If not, bar its id for good."""
        while not (self._root.cleaned / job).exists():
            if Job.forbid(self._root, job):
                return False
            with suppress(NoSuchJob):
                found = Job.open(self._root, job)
                # Until a supervisor has started, the agent that accepted the job may still withdraw
                # it.
                if found.task.supervisor.generation():
                    return True
                self.controller.status(found)
            time.sleep(0.05)
        return True
