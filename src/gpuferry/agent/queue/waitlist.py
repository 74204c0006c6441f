"""One user's waiting jobs on one host. A job that waits is a file here, and no process.

queues/MACHINE/
    dispatcher/            a claim
    standings.json         the dispatcher: each job's place, and what it waits for
    jobs/ID.preparing      it has its ticket, and a supervisor that is getting it ready
    jobs/ID.parked         it is the dispatcher's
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
_FIRST_KINDS = ("sweep", "gpu-memory", "distributed")  # known to a dispatcher that names none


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
        """Give it a ticket, by this host's clock. A trial that waits again has its sweep's."""
        self.stop_older_dispatcher(job)
        request = (job.sweep and self.request_of(job.sweep.id)) or request_for(job.plan, gpus)
        request = request._replace(job=job.id)
        records.write(files.private_folder(self._jobs) / f"{job.id}{PREPARING}", request._asdict())
        return request

    def request_of(self, job_id: str) -> Request | None:
        for stage in (PREPARING, PARKED, PREPARING):  # it may be renamed as we look
            if record := records.read(self._jobs / f"{job_id}{stage}"):
                return records.from_json(Request, record)
        return None

    def requests(self, stage: str) -> list[Request]:
        """In order."""
        ids = [name[: -len(stage)] for name in files.names_in(self._jobs) if name.endswith(stage)]
        for job_id in set(ids) - self._requests.keys():
            if request := self.request_of(job_id):
                self._requests[job_id] = request
            else:  # as a power cut can leave it; the job's next supervisor enlists it anew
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
        """False if there is none."""
        dispatcher = self.dispatcher.last_holder()
        if dispatcher:
            dispatcher.signal(signal.SIGUSR1)
        return bool(dispatcher and dispatcher.is_alive)

    def stop_older_dispatcher(self, job: Job) -> None:
        """End a dispatcher of an earlier release, which would drop this job from the list.

        A dispatcher keeps nothing of its own, and its successor serves the older jobs too.
        """
        dispatcher = self.dispatcher.last_holder()
        understood = self.dispatcher.last_note().get("understands", _FIRST_KINDS)
        if not dispatcher or set(job.plan.requires) <= set(understood):
            return
        watchdog = dispatcher.parent if dispatcher.is_alive else None
        if watchdog and watchdog.name == "ferry-guard":  # which would start it again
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
    return Request(plan.id, time.time(), uuids, wanted.number, wanted.share_mib, plan.time_limit_s)
