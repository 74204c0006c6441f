"""The command line and the variables with which an attempt starts."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import NamedTuple, Sequence

from gpuferry.agent import files, local_packages
from gpuferry.agent.environments import Environment
from gpuferry.agent.jobs import ATTEMPT_MARK, Attempt, Job

_STARTUP_HOOKS = str(Path(__file__).resolve().parents[1] / "runtime" / "startup")

# The user's lines run in the shell that becomes the job, so that what they export holds for it.
_AFTER_SETUP = f"""\
case "$PYTHONPATH" in
    {shlex.quote(_STARTUP_HOOKS)}*) ;;
    *) export PYTHONPATH={shlex.quote(_STARTUP_HOOKS)}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec "$@"
"""


class Launch(NamedTuple):
    command: Sequence[str]
    folder: Path
    variables: dict[str, str]


def prepare(job: Job, attempt: Attempt, environment: Environment, gpus: Sequence[str]) -> Launch:
    plan = job.plan
    command = [environment.python, *plan.command] if plan.in_python else list(plan.command)
    if plan.setup:
        script = "".join(f"{{ {line}\n}} || exit\n" for line in plan.setup) + _AFTER_SETUP
        command = [_shell(), "-c", script, "setup", *command]
    folder = job.task.work / plan.folder
    variables = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        **({"TERM": plan.console.term} if plan.console.terminals else {}),
        **plan.variables,
        **job.secrets(),
        "PWD": str(folder),
        "FERRY_JOB": job.id,
        "FERRY_ATTEMPT": str(attempt.number),
        "FERRY_ROLE": job.task.role,
        "FERRY_INDEX": str(job.task.index),
        ATTEMPT_MARK: str(attempt.path),
        # UUIDs, because CUDA and nvidia-smi number GPUs differently.
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "FERRY_LEASE": ",".join(gpus),
    }
    _activate(job, environment, variables)
    return Launch(command, folder, variables)


def _activate(job: Job, environment: Environment, variables: dict[str, str]) -> None:
    programs = [str(Path(environment.python).parent)]
    if environment.key:
        prefix = Path(environment.python).parents[1]
        variables["VIRTUAL_ENV"] = str(prefix)
        variables.pop("PYTHONHOME", None)
        # Some wheels' own search paths miss these, and a site's CUDA must not come before them.
        nvidia = sorted(prefix.glob("lib/python*/site-packages/nvidia/*"))
        _prepend(variables, "LD_LIBRARY_PATH", _existing(nvidia, "lib"))
        programs += _existing(nvidia, "bin")
    else:
        own = _python_by_its_usual_names(job, environment.python)
        programs = [own, *programs] if job.plan.stack.interpreter else [own]
    site = local_packages.site_folder(job)
    if site.exists():
        variables["FERRY_SITE"] = str(site)
    _prepend(variables, "PATH", _existing([site], "bin") + programs)
    _prepend(variables, "PYTHONPATH", [_STARTUP_HOOKS, *local_packages.import_paths(job)])


def _python_by_its_usual_names(job: Job, python: str) -> str:
    """A folder for PATH. Scripts, because a link would lose a virtual environment."""
    folder = files.private_folder(job.task.path / "bin")
    for name in ("python", "python3"):
        if not (folder / name).exists():
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
            (folder / name).chmod(0o700)
    return str(folder)


def _shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def _existing(parents: Sequence[Path], name: str) -> list[str]:
    return [str(parent / name) for parent in parents if (parent / name).is_dir()]


def _prepend(variables: dict[str, str], name: str, folders: Sequence[str]) -> None:
    if folders:
        variables[name] = os.pathsep.join(filter(None, [*folders, variables.get(name)]))
