"""One user's waiting jobs on one host. A waiting job is a file here, and has no process.

queues/MACHINE/
    dispatcher/            the dispatcher's lock
    standings.json         each job's place in the queue and why it waits, from the dispatcher
    jobs/ID.preparing      the request of a job that a supervisor is preparing
    jobs/ID.parked         the request of a prepared job, which the dispatcher will start
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import NamedTuple, Sequence

from gpuferry.agent.queue.snapshot import Request
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.model.plan import Plan
from gpuferry.core.system import files, records
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import this_machine

PREPARING, PARKED = ".preparing", ".parked"
# What a dispatcher understands if its lock has no `understands` list.
_FIRST_KINDS = ("sweep", "gpu-memory", "distributed")


class Position(NamedTuple):
    place: int | None  # from 1, among all users' jobs
    reason: str


class Waitlist:
    def __init__(self, root: Root, machine: str | None = None) -> None:
        self._folder = root.queues / files.digest_of((machine or this_machine()).encode())[:16]
        self._jobs = self._folder / "jobs"
        self._requests: dict[str, Request] = {}
        self.dispatcher = FileLock(self._folder / "dispatcher")

    def add(self, job: Job, gpus: Sequence[Gpu]) -> Request:
        """Queue a job as of now, by this host's clock. A requeued trial keeps its sweep's place."""
        self.stop_older_dispatcher(job)
        request = (job.sweep and self.request_of(job.sweep.id)) or request_for(job.plan, gpus)
        request = request._replace(job=job.id)
        records.write(files.private_folder(self._jobs) / f"{job.id}{PREPARING}", request._asdict())
        return request

    def request_of(self, job_id: str) -> Request | None:
        for stage in (PREPARING, PARKED, PREPARING):  # the file may be renamed meanwhile
            if record := records.read(self._jobs / f"{job_id}{stage}"):
                return records.from_json(Request, record)
        return None

    def requests(self, stage: str) -> list[Request]:
        """Return the requests at a stage, PREPARING or PARKED, oldest first."""
        ids = [name[: -len(stage)] for name in files.names_in(self._jobs) if name.endswith(stage)]
        for job_id in set(ids) - self._requests.keys():
            if request := self.request_of(job_id):
                self._requests[job_id] = request
            else:  # a power cut left it unreadable; the job's next supervisor adds it again
                self.remove(job_id)
        known = (self._requests[job_id] for job_id in ids if job_id in self._requests)
        return sorted(known, key=lambda request: (request.ticket, request.job))

    def has_parked_jobs(self) -> bool:
        return any(name.endswith(PARKED) for name in files.names_in(self._jobs))

    def is_parked(self, job_id: str) -> bool:
        return (self._jobs / f"{job_id}{PARKED}").exists()

    def park(self, job_id: str) -> None:
        self._move(job_id, PREPARING, PARKED)

    def unpark(self, job_id: str) -> None:
        self._move(job_id, PARKED, PREPARING)

    def remove(self, job_id: str) -> None:
        self._requests.pop(job_id, None)
        for stage in (PREPARING, PARKED):
            (self._jobs / f"{job_id}{stage}").unlink(missing_ok=True)

    def wake_dispatcher(self) -> bool:
        """Signal the dispatcher to read the list again. Return False if none is running."""
        dispatcher = self.dispatcher.last_holder()
        if dispatcher:
            dispatcher.signal(signal.SIGUSR1)
        return bool(dispatcher and dispatcher.is_alive)

    def stop_older_dispatcher(self, job: Job) -> None:
        """Kill a dispatcher of an earlier release if it would drop this job from the list.

        A dispatcher keeps no state of its own, and its successor serves the older jobs too.
        """
        dispatcher = self.dispatcher.last_holder()
        understood = self.dispatcher.last_note().get("understands", _FIRST_KINDS)
        if not dispatcher or set(job.plan.requires) <= set(understood):
            return
        watchdog = dispatcher.parent if dispatcher.is_alive else None
        if watchdog and watchdog.name == "ferry-guard":  # it would restart the dispatcher
            watchdog.signal(signal.SIGKILL)
        while dispatcher.is_alive:
            dispatcher.signal(signal.SIGKILL)
            time.sleep(0.01)

    def position(self, job_id: str) -> Position | None:
        row = (records.read(self._folder / "standings.json") or {}).get("jobs", {}).get(job_id)
        return records.from_row(Position, row) if row else None

    def write_positions(self, positions: dict[str, Position]) -> None:
        with suppress(OSError):
            records.write(self._folder / "standings.json", {"jobs": positions})

    def _move(self, job_id: str, stage: str, next_stage: str) -> None:
        with suppress(FileNotFoundError):
            os.rename(self._jobs / f"{job_id}{stage}", self._jobs / f"{job_id}{next_stage}")


def request_for(plan: Plan, gpus: Sequence[Gpu]) -> Request:
    wanted = plan.gpus
    uuids = [gpu.uuid for gpu in wanted.candidates(gpus)] if wanted.number else []
    request = Request(plan.id, time.time(), uuids, wanted.number, wanted.share_mib)
    return request._replace(limit_s=plan.time_limit_s, ignored=wanted.ignored)
