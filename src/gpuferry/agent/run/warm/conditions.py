"""What an import may have depended on, and so has to be alike for every job forked after it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping, Sequence

from gpuferry.agent.run.launch import Launch
from gpuferry.core.system import files

_SEARCH_PATHS = ("PATH", "PYTHONPATH")
_OF_ONE_JOB = re.compile(
    r"FERRY_(JOB|ATTEMPT|ATTEMPT_FOLDER|PROJECT_FOLDER|ROLE|INDEX|LEASE|SITE)|(OLD)?PWD"
    r"|SSH_\w+|XDG_SESSION_ID|KRB5CCNAME"
)
_READ_AT_IMPORT = re.compile(r"LD_|KERAS|TF_|(PY)?TORCH|JAX|XLA|MPL|MATPLOTLIB|XDG_|TMPDIR|HOME")
_GPUS = "CUDA_VISIBLE_DEVICES"
_SETTINGS_OF_A_PROCESS = ("Umask", "Groups", "Cpus_allowed")


def own_folders(launch: Launch, job_folder: Path) -> list[Path]:
    """The entries of PYTHONPATH that lead into this job."""
    entries = launch.variables.get("PYTHONPATH", "").split(os.pathsep)
    return [launch.folder / entry for entry in entries if _is_own(entry, job_folder)]


def shared_variables(launch: Launch, job_folder: Path) -> dict[str, str]:
    """The job's, without whatever names this one job or its login."""
    shared = {
        name: value for name, value in launch.variables.items() if not _OF_ONE_JOB.fullmatch(name)
    }
    for name in filter(shared.__contains__, _SEARCH_PATHS):
        entries = shared[name].split(os.pathsep)
        shared[name] = os.pathsep.join(path for path in entries if not _is_own(path, job_folder))
    return shared


def of(variables: Mapping[str, str]) -> dict[str, str]:
    """A hash of each condition, by what to call it."""
    values = {f"the variable {name}": value for name, value in variables.items() if name != _GPUS}
    # Which they are is read only at the first op.
    values["the number of GPUs"] = str(len(re.findall("[^,]+", variables.get(_GPUS, ""))))
    status = Path("/proc/self/status").read_text().splitlines()
    settings = "".join(line for line in status if line.startswith(_SETTINGS_OF_A_PROCESS))
    limits = Path("/proc/self/limits").read_text()
    values["a setting of your login"] = f"{settings}{limits}{os.nice(0)}"
    return {what: files.digest_of(os.fsencode(value))[:16] for what, value in values.items()}


def first_change(
    then: Mapping[str, str], now: Mapping[str, str], stamps: Mapping[str, str | None]
) -> str | None:
    changed = sorted(what for what in {*then, *now} if then.get(what) != now.get(what))
    touched = (path for path, stamp in stamps.items() if _stamp(path) != stamp)
    return changed[0] if changed else next(touched, None)


def shadowing_file(looked_up: Sequence[str], folders: Sequence[Path], cwd: Path) -> Path | None:
    """A file of the project's that the import would have taken in place of what it took."""
    wanted = set(looked_up)
    if "matplotlib" in wanted and (cwd / "matplotlibrc").exists():
        return cwd / "matplotlibrc"
    for folder in filter(Path.is_dir, folders):
        for name in sorted(name for name in os.listdir(folder) if name.split(".")[0] in wanted):
            if name.endswith((".py", ".pyc", ".so")) or (folder / name / "__init__.py").exists():
                return folder / name
    return None


def relative_variable(variables: Mapping[str, str], cwd: Path) -> str | None:
    """One that leads the import to a path in the job."""
    for name in filter(_READ_AT_IMPORT.match, variables):
        paths = filter(None, variables[name].split(os.pathsep))
        if any(not os.path.isabs(path) and os.path.exists(cwd / path) for path in paths):
            return name
    return None


def _is_own(entry: str, job_folder: Path) -> bool:
    return not os.path.isabs(entry) or f"{entry}/".startswith(f"{job_folder}/")


def _stamp(path: str) -> str | None:
    """As the warmer takes it. Not by ctime, which changes when uv links a file elsewhere."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
