"""The log files that a batch script names with `--output` and `--error`."""

from __future__ import annotations

import os
import re

from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files

_VARIABLES = {
    "j": "SLURM_JOB_ID",
    "J": "SLURM_JOB_ID",
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "x": "SLURM_JOB_NAME",
    "u": "USER",
    "N": "SLURMD_NODENAME",
}


def deliver(job: Job, attempt: Attempt) -> None:
    """Append an attempt's output to those files, in the working copy, where they are outputs."""
    is_continued, begun = attempt.number > 1 or job.plan.slurm_request.appends_to_logs, set()
    for stream, pattern in job.plan.slurm_request.log_copies.items():
        path = job.task.work / job.plan.folder / _expand(pattern)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "ab" if is_continued or path in begun else "wb") as copy:
                begun.add(path)
                copy.writelines(files.read_chunks(attempt.path / stream))
        except OSError as error:
            attempt.note(f"warning: could not write {path}: {error.strerror}")


def _expand(pattern: str) -> str:
    values = {letter: os.environ.get(name) for letter, name in _VARIABLES.items()}
    values.update({"A": values["A"] or values["j"], "%": "%", "s": "batch"})

    def value_of(match: re.Match[str]) -> str:
        value = values.get(match[2]) or "0"
        return value.zfill(int(match[1] or 0)) if value.isdigit() else value

    return re.sub(r"%(\d*)([%AaJjNnstux])", value_of, pattern)
