"""The end of a Slurm job: telling how Slurm ended it, and writing the log files that it names.

The cause comes from Slurm's state, or else from the batch log. The log is needed inside the
allocation, where the state reads only COMPLETING, and on a cluster without accounting, which soon
forgets an ended job.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from gpuferry.agent.schedulers.slurm.submission import task_suffix
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import files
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
_FILE_NAME_VARIABLES = {
    "j": "SLURM_JOB_ID",
    "J": "SLURM_JOB_ID",
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "x": "SLURM_JOB_NAME",
    "u": "USER",
    "N": "SLURMD_NODENAME",
}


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
        outside = None if job.is_asked_to_stop() else "it was cancelled outside ferry, with scancel"
        return Outcome(State.CANCELLED, exit_code, outside)
    if state == "DEADLINE":
        return Outcome(State.TIMEOUT, exit_code, "it could not end before its deadline", resume)
    return Outcome(State.FAILED, exit_code, may_retry=True)


def copy_to_log_files(job: Job, attempt: Attempt) -> None:
    """Append an attempt's output to the files of `--output` and `--error`, in the working copy."""
    is_continued, begun = attempt.number > 1 or job.plan.slurm_request.appends_to_logs, set()
    for stream, pattern in job.plan.slurm_request.log_copies.items():
        path = job.task.work / job.plan.folder / _expand_file_name(pattern)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "ab" if is_continued or path in begun else "wb") as copy:
                begun.add(path)
                copy.writelines(files.read_chunks(attempt.path / stream))
        except OSError as error:
            attempt.note(f"warning: could not write {path}: {error.strerror}")


def _expand_file_name(pattern: str) -> str:
    values = {letter: os.environ.get(name) for letter, name in _FILE_NAME_VARIABLES.items()}
    values.update({"A": values["A"] or values["j"], "%": "%", "s": "batch"})

    def value_of(match: re.Match[str]) -> str:
        value = values.get(match[2]) or "0"
        return value.zfill(int(match[1] or 0)) if value.isdigit() else value

    return re.sub(r"%(\d*)([%AaJjNnstux])", value_of, pattern)
