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
from gpuferry.core.model.gpu import Gpu, GpuRequest
from gpuferry.core.system import files, records
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import this_machine

PREPARING, PARKED = ".preparing", ".parked"
_FIRST_KINDS = ("sweep", "gpu-memory", "distributed")  # known to a dispatcher that names none


class Standing(NamedTuple):
    place: int | None  # from 1, among all users' jobs
    reason: str


class Waitlist:
    def __init__(self, root: Root, machine: str | None = None) -> None:
        self._folder = root.queues / files.digest_of((machine or this_machine()).encode())[:16]
        self._jobs = self._folder / "jobs"
        self._wants: dict[str, Request] = {}
        self.dispatcher = FileLock(self._folder / "dispatcher")

    def enlist(self, job: Job, gpus: Sequence[Gpu]) -> Request:
        """Give it a ticket, by this host's clock. A trial that waits again has its sweep's."""
        self.dismiss_older_dispatcher(job)
        want = (job.sweep and self.want_of(job.sweep.id)) or want_for(job, gpus)
        want = want._replace(job=job.id)
        records.write(files.private_folder(self._jobs) / f"{job.id}{PREPARING}", want._asdict())
        return want

    def want_of(self, job_id: str) -> Request | None:
        for stage in (PREPARING, PARKED, PREPARING):  # it may be renamed as we look
            if record := records.read(self._jobs / f"{job_id}{stage}"):
                return records.from_json(Request, record)
        return None

    def wants(self, stage: str) -> list[Request]:
        """In order."""
        ids = [name[: -len(stage)] for name in files.names_in(self._jobs) if name.endswith(stage)]
        for job_id in set(ids) - self._wants.keys():
            if want := self.want_of(job_id):
                self._wants[job_id] = want
            else:  # as a power cut can leave it; the job's next supervisor enlists it anew
                self.remove(job_id)
        known = (self._wants[job_id] for job_id in ids if job_id in self._wants)
        return sorted(known, key=lambda want: (want.ticket, want.job))

    def has_parked_jobs(self) -> bool:
        return any(name.endswith(PARKED) for name in files.names_in(self._jobs))

    def is_parked(self, job_id: str) -> bool:
        return (self._jobs / f"{job_id}{PARKED}").exists()

    def park(self, job_id: str) -> None:
        self._move(job_id, PREPARING, PARKED)

    def unpark(self, job_id: str) -> None:
        self._move(job_id, PARKED, PREPARING)

    def remove(self, job_id: str) -> None:
        self._wants.pop(job_id, None)
        for stage in (PREPARING, PARKED):
            (self._jobs / f"{job_id}{stage}").unlink(missing_ok=True)

    def wake_dispatcher(self) -> bool:
        """False if there is none."""
        dispatcher = self.dispatcher.last_holder()
        if dispatcher:
            dispatcher.signal(signal.SIGUSR1)
        return bool(dispatcher and dispatcher.is_alive)

    def dismiss_older_dispatcher(self, job: Job) -> None:
        """End a dispatcher of an earlier release, which would drop this job from the list.

        A dispatcher keeps nothing of its own, and its successor serves the older jobs too.
        """
        dispatcher, understood = self.dispatcher.last_holder(), self.dispatcher.last_note()
        if not dispatcher or set(job.plan.requires) <= set(
            understood.get("understands", _FIRST_KINDS)
        ):
            return
        guard = dispatcher.parent if dispatcher.is_alive else None
        if guard and guard.name == "ferry-guard":  # which would start it again
            guard.signal(signal.SIGKILL)
        while dispatcher.is_alive:
            dispatcher.signal(signal.SIGKILL)
            time.sleep(0.01)

    def standing(self, job_id: str) -> Standing | None:
        row = (records.read(self._folder / "standings.json") or {}).get("jobs", {}).get(job_id)
        return records.from_row(Standing, row) if row else None

    def post(self, standings: dict[str, Standing]) -> None:
        with suppress(OSError):
            records.write(self._folder / "standings.json", {"jobs": standings})

    def _move(self, job_id: str, stage: str, next_stage: str) -> None:
        with suppress(FileNotFoundError):
            os.rename(self._jobs / f"{job_id}{stage}", self._jobs / f"{job_id}{next_stage}")


def want_for(job: Job, gpus: Sequence[Gpu]) -> Request:
    return want_of_request(job.id, job.plan.gpus, job.plan.time_limit_s, gpus)


def want_of_request(
    name: str, request: GpuRequest, limit_s: float | None, gpus: Sequence[Gpu]
) -> Request:
    candidates = [gpu.uuid for gpu in request.candidates(gpus)] if request.number else []
    return Request(name, time.time(), candidates, request.number, request.share_mib, limit_s)
