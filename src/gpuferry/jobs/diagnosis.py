"""Reads from the end of a failed job's log why it failed, and suggests what to do."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.jobs.index import KnownJob
from gpuferry.link.client import AgentClient
from gpuferry.plan import ignores, listing, projects
from gpuferry.plan.options import Options

_GPU_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|OOM when allocating"
    r"|RESOURCE_EXHAUSTED: Out of memory|CU\w+_STATUS_ALLOC_FAILED"
)
_NOT_FOUND = re.compile(
    r"no such file|not found|does ?n.t exist|could not find|cannot find|NotFound", re.I
)
_LINES_THAT_MATTER = 40
_SMALL_BYTES = 10**6  # a larger file is data, which is better not copied for every job
_NEIGHBOURS_ASKED = 20


class Diagnosis(NamedTuple):
    reason: str
    hint: str


_KNOWN_FAILURES = (
    (
        r"^(?=.*Permission denied).*/environments/[0-9a-f]{20}-\d+/",
        Diagnosis(
            "it tried to change the installed packages, which jobs share",
            "--env FERRY_OWN_ENVIRONMENT=1, which gives the job a copy that it may change",
        ),
    ),
    (
        r"Argument\(s\) not recognized: \{'lr'|Invalid filepath extension",
        Diagnosis(
            "this is Keras 2 code, and it ran on Keras 3",
            "--with 'tensorflow<2.16', or --with tf_keras --env TF_USE_LEGACY_KERAS=1",
        ),
    ),
    ("_ARRAY_API not found", Diagnosis("a package was built for numpy 1", "--with 'numpy<2'")),
    (
        "Descriptors cannot (not )?be created directly",
        Diagnosis("a package was built for an older protobuf", "--with 'protobuf<3.21'"),
    ),
    (
        "Weights only load failed",
        Diagnosis(
            "since 2.6, PyTorch by default refuses a checkpoint that holds more than weights",
            "--env TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, if you trust the checkpoint",
        ),
    ),
    (
        "Loaded runtime CuDNN library",
        Diagnosis(
            "another cuDNN was loaded before the right one", "no --module or --setup for CUDA"
        ),
    ),
    (
        "CUDA_ERROR_INVALID_PTX|no kernel image is available",
        Diagnosis("the framework has no code for this GPU", "ferry env, to see what fits"),
    ),
)


def is_unexplained(report: JobReport) -> bool:
    """Say whether the job has failed for a cause that only its log can tell."""
    return report.state == State.FAILED and bool(report.culprit or not report.reason)


def explained(agent: AgentClient, job: KnownJob) -> JobReport:
    """Return the job's report, with the cause of a failure if its log shows one."""
    report = job.last_report
    if not is_unexplained(report) or not (found := _from_log_tail(agent, job, report.culprit)):
        return report
    reason = f"{report.reason}: {found.reason}" if report.reason else found.reason
    return report._replace(reason=reason, hint=found.hint)


def _from_log_tail(agent: AgentClient, job: KnownJob, task: str | None) -> Diagnosis | None:
    # The last complaint is the one that ended it; earlier ones may have been survived.
    words = agent.log_tail(job.id, task)
    lines = [line for line in words.splitlines() if line.strip()]
    for line in reversed(lines[-_LINES_THAT_MATTER:]):
        if found := _from_message(line, job) or _unsent_file(line, agent, job):
            return found
    return None


def _from_message(line: str, job: KnownJob) -> Diagnosis | None:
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
    for symptom, diagnosis in _KNOWN_FAILURES:
        if re.search(symptom, line):
            return diagnosis
    if re.match(r"(\S*\._Array)?MemoryError\b", line) or "std::bad_alloc" in line:
        return Diagnosis(f"it asked for more memory than {host} has", "less data held in memory")
    if match := re.search(r"(?:Error|python[0-9.]*): No module named '?([\w.]+)", line):
        return _missing_module(match[1], job)
    return None


def _missing_module(module: str, job: KnownJob) -> Diagnosis:
    from gpuferry.plan.needs import imports

    top = module.partition(".")[0]
    if top == "pip":
        return Diagnosis("jobs share their environment, so it has no pip", "--with PACKAGE")
    if job.project and any(Path(job.project, job.folder, n).exists() for n in (top, f"{top}.py")):
        return Diagnosis(
            f"the module {module} is in your project, but the job cannot import it",
            "check that no ignore file excludes it, and that it is beside the script",
        )
    if Options(python=(job.options or {}).get("python")).has_own_interpreter:
        hint = "install it in that environment, or leave out --python so that ferry builds one"
    elif package := imports.package_for_import(module):
        hint = f"--with {package}"
    else:
        hint = f"--with PACKAGE, naming the package that provides {top}"
    return Diagnosis(f"the module {module} is not installed", hint)


def _unsent_file(line: str, agent: AgentClient, job: KnownJob) -> Diagnosis | None:
    if not job.project or not _NOT_FOUND.search(line):
        return None
    project, copy = Path(job.project), job.last_report.folder
    for word in _words(line):
        if is_in_copy := word.startswith(f"{copy}/"):
            word = f"{project}{word.removeprefix(copy)}"
        local = Path(os.path.normpath(project / job.folder / word))
        if not os.path.exists(local) or project.is_relative_to(local):
            continue
        if not local.is_relative_to(project) or (os.path.isabs(word) and not is_in_copy):
            reason = f"{word} exists here, but not on {job.target.address}"
            if word.startswith(".."):
                place = listing.tree_path(local, project)
                return Diagnosis(reason, f"copy it to {place} in the project")
            if line.rstrip("'\". ").endswith(word):
                ways = "--data PATH or --link PATH=HOSTPATH"
                return Diagnosis(reason, f"a relative path inside the project, with {ways}")
            continue
        path = local.relative_to(project)
        if ignores.is_env_file(path.name):
            return Diagnosis(
                f"{path} is never sent", f"--env-file {word}, which sets its variables"
            )
        if projects.holds_home(project) and not projects.has_marker(project):
            return Diagnosis(
                f"{path} exists here, but the home folder is not sent",
                "move the job's files to a folder of their own, and run it there",
            )
        if way := _how_to_send(path, project, agent, job):
            return Diagnosis(f"{path} exists here, but was not sent", way)
    return None


def _how_to_send(path: Path, project: Path, agent: AgentClient, job: KnownJob) -> str | None:
    """Return the option or the rule that sends a path of the project, or None if it was sent."""

    def was_sent(each: Path) -> bool:
        return agent.was_sent(job.id, each.as_posix())

    def is_sent_empty(folder: Path) -> bool:
        inside = sorted(os.listdir(project / folder))[:_NEIGHBOURS_ASKED]
        return not any(was_sent(folder / name) for name in inside)

    unsent = next((p for p in (*reversed(path.parents[:-1]), path) if not was_sent(p)), None)
    if unsent is None:
        return None
    local = project / unsent
    if unsent.parent.name and is_sent_empty(unsent.parent):
        local = local.parent
    elif local.is_file() and not local.is_symlink() and local.stat().st_size <= _SMALL_BYTES:
        return f"add the line !{unsent.as_posix()} to .ferryignore"
    return f"--data {os.path.relpath(local, project / job.folder)}"


def _words(line: str) -> Iterator[str]:
    """Yield every part of a message that could be a path."""
    yield from (quoted[1:-1] for quoted in re.findall(r"'[^']+'|\"[^\"]+\"", line))
    yield from (
        word.rstrip(".") for word in re.split(r"[\s'\"`:;,=()\[\]]+", line) if word.strip(".")
    )
