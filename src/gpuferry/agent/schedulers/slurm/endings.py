"""How Slurm ended a job: by its state, or by what it wrote in the batch log.

The log serves inside the allocation, where the state reads only COMPLETING, and on a cluster
without accounting, which forgets a job minutes after its end.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from gpuferry.agent.schedulers.slurm.submission import task_suffix
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.quantities import format_duration

BEGINNING = "ferry: the allocation begins"
REQUEUED = "REQUEUED"

_TAIL_BYTES = 64 * 1024
_SIGNS = (
    ("TIMEOUT", r"\*\*\* JOB .* DUE TO TIME LIMIT"),
    ("PREEMPTED", r"\*\*\* JOB .* DUE TO PREEMPTION"),
    ("NODE_FAIL", r"\*\*\* JOB .* DUE TO NODE FAILURE"),
    (REQUEUED, r"\*\*\* JOB .* DUE TO JOB REQUEUE"),
    ("OUT_OF_MEMORY", r"exceeded .*memory limit"),
    ("CANCELLED", r"\*\*\* JOB .* CANCELLED AT"),
    ("OUT_OF_MEMORY", r"Detected \d+ oom.kill"),
)


def log_of(job: Job) -> str | None:
    """Return what the batch log has gained since the latest allocation began."""
    path = (job.sweep or job).path / f"slurm{task_suffix(job)}.log"
    with suppress(FileNotFoundError), open(path, "rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
        return log.read().decode(errors="replace").rpartition(BEGINNING)[2]
    return None


def state_in_log(job: Job) -> str | None:
    text = log_of(job) or ""
    return next((state for state, sign in _SIGNS if re.search(sign, text, re.IGNORECASE)), None)


def outcome_of(state: str, job: Job, exit_code: int | None = None) -> Outcome:
    resume, limit_s = f"ferry resume {job.id}", job.plan.time_limit_s
    on_its_own = f"{resume}; with --retries it starts again by itself"
    length = f" of {format_duration(limit_s)}" if limit_s else ""
    known = {
        "TIMEOUT": (
            State.TIMEOUT,
            f"it reached its time limit{length}",
            f"{resume}, with more --time",
        ),
        "OUT_OF_MEMORY": (
            State.FAILED,
            "it was killed for using more memory than it had asked Slurm for",
            f"{resume}, with more --memory",
        ),
        "PREEMPTED": (State.FAILED, "Slurm pre-empted it for another job", on_its_own),
        "NODE_FAIL": (State.LOST, "its node failed", on_its_own),
        "BOOT_FAIL": (State.LOST, "its node failed to boot", on_its_own),
        REQUEUED: (State.LOST, "Slurm requeued it", resume),
    }
    if state in known:
        name, reason, hint = known[state]
        return Outcome(name, exit_code, reason, hint, may_retry=True)
    if state == "CANCELLED":
        outside = None if job.stop_request() else "it was cancelled outside ferry, with scancel"
        return Outcome(State.CANCELLED, exit_code, outside)
    if state == "DEADLINE":
        return Outcome(State.TIMEOUT, exit_code, "it could not end before its deadline", resume)
    return Outcome(State.FAILED, exit_code, may_retry=True)
