"""The command line and the variables with which an attempt starts."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Container, NamedTuple, Sequence

from gpuferry.agent.env import activation, containers, script_environments, site_modules
from gpuferry.agent.env.activation import STARTUP_HOOKS
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store.attempts import ATTEMPT_MARK, Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.gpu import cuda_variables
from gpuferry.core.model.plan import Plan
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import agent_command

# The user's lines run in the shell that becomes the job, so that what they export holds for it.
_AFTER_SETUP = f"""\
case "$PYTHONPATH" in
    {shlex.quote(STARTUP_HOOKS)}*) ;;
    *) export PYTHONPATH={shlex.quote(STARTUP_HOOKS)}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
{script_environments.KEEP_HOOK}
exec "$@"
"""

# Keeps the environment's own libraries first, and points XLA to a loaded module's libdevice.
_AFTER_MODULES = """\
[ -z "$FERRY_LIBRARIES" ] || export LD_LIBRARY_PATH="$FERRY_LIBRARIES:$LD_LIBRARY_PATH"
case "$XLA_FLAGS" in
    *xla_gpu_cuda_data_dir*) ;;
    *) if ferry_nvcc=$(command -v nvcc); then
        export XLA_FLAGS="--xla_gpu_cuda_data_dir=${ferry_nvcc%/bin/nvcc} $XLA_FLAGS"
    fi ;;
esac"""
_USABLE_SHARE = 0.95  # the rest is for CUDA's own context
_SETUP_FAILED = '{ s=$?; echo "ferry: a --setup or --module step failed" >&2; exit $s; }'


class Launch(NamedTuple):
    command: Sequence[str]
    folder: Path
    variables: dict[str, str]
    inherited: Sequence[int] = ()


def confined_to(gpus: Sequence[Json]) -> dict[str, str]:
    """Return CUDA's variables for these GPUs, and the variables that describe the lease.

    `_ferry_job.confine` uses the lease to translate a script's own CUDA_VISIBLE_DEVICES.
    """
    variables = cuda_variables(gpus)
    return {
        **variables,
        "FERRY_LEASE_DEVICES": variables["CUDA_VISIBLE_DEVICES"],
        "FERRY_LEASE": ",".join(gpu["uuid"] or gpu["device"] for gpu in gpus),
    }


def for_gpus(gpus: Sequence[Json], plan: Plan) -> dict[str, str]:
    """Return the variables that confine a job to its GPUs, and to its share of them."""
    variables = confined_to(gpus)
    if gpus and (share_mib := plan.gpus.share_mib):
        nominal_mib = min(gpu.get("memory_mib", 0) for gpu in gpus) or share_mib
        variables.update(_limited_to(share_mib / nominal_mib, plan.variables))
    return variables


def _limited_to(fraction: float, chosen: Container[str]) -> dict[str, str]:
    """Return the variables that keep TensorFlow and JAX from taking most of a shared GPU."""
    variables = {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{min(fraction, 1) * _USABLE_SHARE:.3f}",
    }
    return {name: value for name, value in variables.items() if name not in chosen}


def coordinator(job: Job, attempt: Attempt) -> Launch:
    """Return the command of a distributed job, whose program is ferry's own coordinator."""
    command = agent_command("coordinate", str(job.root.path), job.id)
    return Launch(command, job.path, {**os.environ, ATTEMPT_MARK: str(attempt.path)})


def prepare(
    job: Job,
    attempt: Attempt,
    environment: Environment,
    gpu_variables: dict[str, str],
    python_arguments: Sequence[str] = (),
) -> Launch:
    """Return the job's command, or with `python_arguments` a command that runs Python on those."""
    plan = job.plan
    starter = plan.shape.starter if plan.shape else ()
    if python_arguments:
        plan, starter = plan._replace(command=python_arguments, in_python=True, setup=()), ()
    command = [environment.python, *plan.command] if plan.in_python else list(plan.command)
    if plan.resume_arguments and not python_arguments and _is_retry_or_resume(job, attempt):
        command += plan.resume_arguments
    if starter:
        command = [environment.python, *starter, *command]
    setup = list(plan.setup)
    if environment.modules and not environment.image:
        setup = [site_modules.load_command(environment.modules), _AFTER_MODULES, *setup]
    is_batch = plan.batch or (plan.shape and "SLURM_JOB_ID" in os.environ)
    if is_batch and (plan.setup or not plan.in_python) and not environment.image:
        setup.insert(0, site_modules.DEFINE_FUNCTIONS)
    if setup:
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        script = "".join(f"{{ {line}\n}} || {_SETUP_FAILED}\n" for line in setup) + _AFTER_SETUP
        command = [
            *(containers.SHELL if environment.image else [shell]),
            "-c",
            script,
            "setup",
            *command,
        ]
    folder = job.task.work / plan.folder
    variables = {
        **(containers.login_variables() if environment.image else os.environ),
        "PYTHONUNBUFFERED": "1",
        **({"TERM": plan.console.term} if plan.console.terminals else {}),
        **plan.variables,
        **job.secrets.variables(),
        "PWD": str(folder),
        "FERRY_JOB": job.id,
        "FERRY_ATTEMPT": str(attempt.number),
        "FERRY_ROLE": job.task.role,
        "FERRY_INDEX": str(job.task.index),
        ATTEMPT_MARK: str(attempt.path),
        "FERRY_PROJECT_FOLDER": str(job.task.work),
        **gpu_variables,
        "FERRY_STEP": os.environ.get("SLURM_STEP_ID", ""),
        **({"SLURM_SUBMIT_DIR": str(folder)} if is_batch else {}),
    }
    activate = containers.activate if environment.image else activation.activate
    activate(job, environment, variables)
    return Launch(command, folder, variables)


def _is_retry_or_resume(job: Job, attempt: Attempt) -> bool:
    """Say whether the job was resumed, or an earlier attempt has run.

    A task on a new node cannot see earlier attempts, so a distributed job's are taken to have run.
    """
    earlier = (job.plan.shape or job.task.attempt(n).start() for n in range(1, attempt.number))
    return job.plan.is_resumed or any(earlier)


def contained(job: Job, environment: Environment, launch: Launch) -> Launch:
    """Wrap `launch` to run in the environment's image, if any. Its variables must be final."""
    if not environment.image:
        return launch
    command, variables = containers.enter(
        job, environment, launch.command, launch.folder, launch.variables
    )
    return launch._replace(command=command, variables=variables)
