"""Reads from the end of a failed job's log why it failed, and suggests what to do."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State, signal_in_words
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs.diagnosis import packages, unsent, versions
from gpuferry.jobs.diagnosis.failure import Diagnosis, Failure
from gpuferry.jobs.index import KnownJob
from gpuferry.link.client import AgentClient
from gpuferry.plan import spec, variables

_GPU_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|OOM when allocating"
    r"|RESOURCE_EXHAUSTED: Out of memory|CU\w+_STATUS_ALLOC_FAILED"
)
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?([A-Za-z_][\w.]*(Error|Exception): .*)")
_LINES_THAT_MATTER = 40


class _Known(NamedTuple):
    """A known failure, which is recognised by one line of the log."""

    symptom: str
    diagnosis: Diagnosis
    # Says whether the job has already followed the hint.
    is_tried: Callable[[Failure], object] = lambda _: False


_KNOWN_FAILURES = (
    _Known(
        r"^(?=.*Permission denied).*/environments/[0-9a-f]{20}-\d+/",
        Diagnosis(
            "it tried to change the installed packages, which jobs share",
            "--env FERRY_OWN_ENVIRONMENT=1, which gives the job a copy that it may change",
        ),
        lambda failure: failure.options.env.get("FERRY_OWN_ENVIRONMENT") == "1",
    ),
    _Known(
        r"Argument\(s\) not recognized: \{'lr'|Invalid filepath extension",
        Diagnosis(
            "this is Keras 2 code, and it ran on Keras 3",
            "--with 'tensorflow<2.16', or --with tf_keras --env TF_USE_LEGACY_KERAS=1",
            blames_versions=True,
        ),
        lambda failure: failure.has_older("keras", (3,)),
    ),
    _Known(
        "_ARRAY_API not found",
        Diagnosis("a package was built for numpy 1", "--with 'numpy<2'", blames_versions=True),
        lambda failure: failure.has_older("numpy", (2,)),
    ),
    _Known(
        "Descriptors cannot (not )?be created directly",
        Diagnosis(
            "a package was built for an older protobuf",
            "--with 'protobuf<3.21'",
            blames_versions=True,
        ),
        lambda failure: failure.has_older("protobuf", (3, 21)),
    ),
    _Known(
        "Weights only load failed",
        Diagnosis(
            "since 2.6, PyTorch by default refuses a checkpoint that holds more than weights",
            "--env TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, if you trust the checkpoint",
        ),
        lambda failure: "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" in failure.options.env,
    ),
    _Known(
        r"(^|: )(uv|pixi|pipenv|poetry|pdm): (No such file|(command )?not found)",
        Diagnosis(
            "the host does not have that tool, whose work ferry has done",
            "the command without `uv run`, `pixi run` or the like, as in ferry run train.py",
        ),
    ),
    _Known(
        "environment variable (RANK|WORLD_SIZE|MASTER_ADDR) expected|KeyError: '(LOCAL_)?RANK'",
        Diagnosis("the script expects torchrun to start it", "--launcher torchrun"),
        lambda failure: failure.options.launcher == "torchrun",
    ),
    _Known(
        "Loaded runtime CuDNN library",
        Diagnosis(
            "another cuDNN was loaded before the right one", "no --module or --setup for CUDA"
        ),
    ),
    _Known(
        "CUDA_ERROR_INVALID_PTX|no kernel image is available",
        Diagnosis("the framework has no code for this GPU", "ferry env, to see what fits"),
    ),
)


def is_unexplained(report: JobReport) -> bool:
    """Say whether the job has failed, and its report does not fully explain why."""
    is_unbuilt = versions.UNBUILT.search(report.reason or "")
    return report.state == State.FAILED and bool(report.culprit or not report.reason or is_unbuilt)


def explained(agent: AgentClient, job: KnownJob) -> JobReport:
    """Return the job's report, with the cause of a failure if its log shows one."""
    report, failure = job.last_report, Failure(agent, job)
    if not is_unexplained(report):
        return report
    if versions.UNBUILT.search(report.reason or ""):
        return report._replace(hint=_with_as_of(report.hint, failure))
    lines = [line for line in agent.log_tail(job.id, report.culprit).splitlines() if line.strip()]
    found = from_log(lines[-_LINES_THAT_MATTER:], failure)
    if (by_signal := signal_in_words(report.exit_code)) and (
        not found or found.reason.startswith("perhaps")
    ):
        return report._replace(
            reason=f"{report.reason}: {by_signal}" if report.reason else by_signal
        )
    if not found:
        return report
    reason = f"{report.reason}: {found.reason}" if report.reason else found.reason
    hint = _with_as_of(found.hint, failure) if found.blames_versions else found.hint
    return report._replace(reason=reason, hint=hint)


def from_log(lines: Sequence[str], failure: Failure) -> Diagnosis | None:
    # Search backwards: the last error ended the job, which may have survived earlier ones.
    is_last_error = True
    for number, line in reversed(list(enumerate(lines))):
        found = (
            _from_message(line, failure)
            or packages.from_line(line, failure)
            or unsent.from_line(line, failure)
        )
        if not found and is_last_error and (error := _EXCEPTION.match(line)):
            is_last_error = False
            message = "\n".join([error[2], *lines[number + 1 :]])
            found = (
                packages.asked_for(message, failure)
                or _unpassed_variables(failure, named_in=message)
                or versions.from_error(error[2], lines[:number], failure)
            )
        if found:
            return found
    guess = _unpassed_variables(failure)
    return guess and guess._replace(reason=f"perhaps because {guess.reason}")


def _from_message(line: str, failure: Failure) -> Diagnosis | None:
    job = failure.job
    host = job.target.address
    if _GPU_MEMORY.search(line):
        return Diagnosis(
            "the GPU ran out of memory",
            "a smaller batch or model, or a larger GPU (--gpus MODEL:1)",
        )
    if match := re.search(r"No space left on device|Disk quota exceeded", line):
        what = "your quota" if "quota" in match[0] else "a disk"
        return Diagnosis(
            f"{what} on {host} is full",
            f"ferry clean --on {job.target.name}, and then ferry resume {job.id}",
        )
    for known in _KNOWN_FAILURES:
        if re.search(known.symptom, line) and not known.is_tried(failure):
            return known.diagnosis
    if re.match(r"(\S*\._Array)?MemoryError\b", line) or "std::bad_alloc" in line:
        return Diagnosis(f"it asked for more memory than {host} has", "less data held in memory")
    return None


def _unpassed_variables(failure: Failure, named_in: str | None = None) -> Diagnosis | None:
    """Name the variables that the job lacked: those in an error's message, or else any."""
    if not failure.job.project:
        return None
    options = failure.options
    secrets = {*options.secret}
    with suppress(UsageError):  # a file may have gone since
        secrets.update(spec.read_secrets(options._replace(secret=())))
    # If a library reads the variable, its name is only in the error, not in the project's code.
    mentioned = re.findall(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b", named_in or "")
    read = variables.read_by(failure.code, in_shell=not failure.plan.in_python)
    read = [name for name in read if named_in is None or name in named_in]
    names = variables.left_behind([*read, *mentioned], failure.job.target, options, secrets)
    return Diagnosis(*variables.describe(names)) if names else None


def _with_as_of(hint: str | None, failure: Failure) -> str | None:
    if not (day := versions.day_of_old_commit(failure)):
        return hint
    return versions.hint_for(day, failure) + (f"; or {hint}" if hint else "")
