"""Puts a job's environment into its variables, as an `activate` script would."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path
from string import Template
from typing import Sequence

from gpuferry.agent.env import integrity, local_packages, script_environments
from gpuferry.agent.env.environments import Environment, merged
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.this_agent import RUNTIME_FOLDER

STARTUP_HOOKS = f"{RUNTIME_FOLDER}/startup"

# `pip install` succeeds if all that it names is there already, as after `-r requirements.txt`.
_PIP = """\
for word; do
    shift
    case "$word" in -q* | --quiet | -U | --upgrade | --user | pip) ;; *) set -- "$@" "$word" ;; esac
done
[ "$*" = install ] && exit
if [ "$1" = install ] && {uv} pip "$@" --dry-run --offline --no-cache 2>&1 | grep -q 'no changes'
then exit; fi
echo 'ferry: jobs share this environment, so it has no pip; use --with' >&2
exit 1"""


def activate(job: Job, environment: Environment, variables: dict[str, str]) -> None:
    programs = [str(Path(environment.python).parent)]
    _add_own_variables(job, environment, variables)
    if environment.key:
        prefix = environment.prefix
        variables["VIRTUAL_ENV"] = str(prefix)
        variables.pop("PYTHONHOME", None)
        if "PYTHONPATH" not in {**job.plan.variables, **job.secrets.variables()}:
            # The login's PYTHONPATH would shadow the job's packages.
            variables.pop("PYTHONPATH", None)
        if integrity.is_sealed(prefix) and not integrity.is_write_protected(prefix):
            variables["FERRY_SEALED"] = str(prefix)
        programs += _expose_cuda(prefix, environment, variables)
        uv = shlex.quote(str(job.root.tool("uv", str(job.plan.stack.uv))))
        # These scripts hide the host's pip and conda's.
        no_pip = _scripts(job, ["pip", "pip3"], _PIP.format(uv=uv))
        programs.insert(0 if job.plan.stack.conda_packages else len(programs), no_pip)
    else:
        # These are scripts, because Python run through a symlink loses its virtual environment.
        own = _scripts(job, ["python", "python3"], f'exec {shlex.quote(environment.python)} "$@"')
        # Only the user's own interpreter, which has no recorded version, adds its folder to PATH.
        programs = [own] if environment.python_version else [own, *programs]
    site = local_packages.site_folder(job)
    if site.exists():
        variables["FERRY_SITE"] = str(site)
    programs = _existing([site], "bin") + programs
    _prepend(variables, "PATH", programs)
    if job.plan.shape and not job.plan.in_python:
        _keep_hooks(job, variables)
    if job.plan.stack.activates:
        script_environments.intercept_activation(job, programs, variables)
    _prepend(variables, "PYTHONPATH", [STARTUP_HOOKS, *local_packages.import_paths(job)])


def _keep_hooks(job: Job, variables: dict[str, str]) -> None:
    """Restore the hooks after a script's `PYTHONPATH=. python`, since a task's ports need them."""
    hooks, folder = shlex.quote(STARTUP_HOOKS), files.private_folder(job.task.path / "hooked")
    for name in ("python", "python3", "torchrun", "accelerate", "deepspeed"):
        if program := shutil.which(name, path=variables["PATH"]):
            (folder / name).write_text(
                f'#!/bin/sh\ncase ":$PYTHONPATH:" in *:{hooks}:*) ;;\n'
                f'*) export PYTHONPATH={hooks}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac\n'
                f'exec {shlex.quote(program)} "$@"\n'
            )
            (folder / name).chmod(0o700)
    _prepend(variables, "PATH", [str(folder)])


def _add_own_variables(job: Job, environment: Environment, variables: dict[str, str]) -> None:
    """Add the variables of the conda packages and compilers. The user's own values win."""
    conda = job.plan.stack.conda_packages
    known = {**variables, **environment.variables, "PIXI_PROJECT_ROOT": str(job.task.work)}
    listed = conda.variables if conda else {}
    own = {name: Template(value).safe_substitute(known) for name, value in listed.items()}
    own = merged(environment.variables, own)
    given = {
        name: variables[name]
        for name in own.keys() & {*job.plan.variables, *job.secrets.variables()}
    }
    variables.update(merged(merged(variables, own), given))


def _expose_cuda(prefix: Path, environment: Environment, variables: dict[str, str]) -> list[str]:
    """Put the environment's CUDA in `variables`. Return the folders with XLA's `ptxas`."""
    packages = [prefix / "lib" / name / "site-packages" for name in files.names_in(prefix / "lib")]
    vendors = [site / "nvidia" for site in packages]
    nvidia = sorted(vendor / name for vendor in vendors for name in files.names_in(vendor))
    conda = [Path(environment.cuda_prefix)] if environment.cuda_prefix else []
    tensorrt = _existing(packages, "tensorrt") + _existing(packages, "tensorrt_libs")
    # Some wheels' own search paths miss these, and a site's CUDA must not come before them.
    libraries = _existing([*nvidia, *conda], "lib") + tensorrt
    _prepend(variables, "LD_LIBRARY_PATH", libraries)
    variables["FERRY_LIBRARIES"] = os.pathsep.join(libraries)
    flags = variables.get("XLA_FLAGS", "")
    if "xla_gpu_cuda_data_dir" not in flags and (nvvm := _existing(nvidia, "nvvm")):
        variables["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={Path(nvvm[0]).parent} {flags}".strip()
    if nvidia or conda:
        # For a GPU newer than the framework, the driver compiles more than its default cache holds.
        variables.setdefault("CUDA_CACHE_MAXSIZE", str(2**32))
    return _existing(nvidia, "bin")


def _scripts(job: Job, names: Sequence[str], body: str) -> str:
    """Write a shell script under each name, and return their folder, for PATH."""
    folder = files.private_folder(job.task.path / "bin")
    for name in names:
        if not (folder / name).exists():
            # The write is atomic, since a script that is still empty would exit with 0.
            with tempfiles.replacing(folder / name) as temporary:
                temporary.write_text(f"#!/bin/sh\n{body}\n")
                temporary.chmod(0o700)
    return str(folder)


def _existing(parents: Sequence[Path], name: str) -> list[str]:
    return [str(parent / name) for parent in parents if (parent / name).is_dir()]


def _prepend(variables: dict[str, str], name: str, folders: Sequence[str]) -> None:
    if folders:
        variables[name] = os.pathsep.join(filter(None, [*folders, variables.get(name)]))
