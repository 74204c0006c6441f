"""Provides a job's Python: the user's interpreter, the agent's own, or a built environment."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Callable

from gpuferry.agent.env import environments, local_packages, script_environments
from gpuferry.agent.env.environments import AGENT_VERSION, Environment, has_changed, recorded
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name

_COMPILING = {"triton", "deepspeed"}  # packages that compile code while the job runs


def needs_building(job: Job) -> bool:
    """Say whether `provide` would have to resolve or build an environment."""
    stack = job.plan.stack
    if job.plan.container:
        return not recorded(job)
    if recorded(job) or not stack.uv or script_environments.python_on_host(job.plan):
        return False
    return not environments.has_built(job.root, stack)


def provide(job: Job, pause: Callable[[float], None], note: Callable[[str], None]) -> Environment:
    """Return the job's environment, building it if need be, and record it with the job."""
    # A secret may name a private index, and without it a public index would be used.
    job.require_secrets()
    if job.plan.container:
        return _provide_image(job, pause, note)
    own = recorded(job)
    # A node may lack the interpreter on which the login node built the environment.
    if own and os.path.exists(own.python) and not has_changed(job.root, own):
        return own
    stack = job.plan.stack
    of_sweep = recorded(job.sweep) if job.sweep else None
    installs_own = any(package.build_key for package in stack.local_packages)
    if of_sweep and not installs_own and not has_changed(job.root, of_sweep):
        environment = of_sweep
    elif stack.interpreter:
        environment = Environment(_find_interpreter(stack.interpreter))
    elif python := script_environments.python_on_host(job.plan):
        note(f"the script activates {Path(python).parents[1]}, so no environment is built")
        environment = Environment(python)
    elif stack.uv:
        from gpuferry.agent.env import building

        environment = building.provide(job, pause, note)
    else:
        environment = Environment(sys.executable, AGENT_VERSION)
    if stack.toolchain.is_needed or _COMPILING & environment.names:
        from gpuferry.agent.env import toolchain

        environment = toolchain.equip(job, environment, pause, note)
    if job.plan.modules:
        from gpuferry.agent.env import site_modules

        names = site_modules.resolve(job.plan.modules, job.plan.cuda, job.plan.cudnn)
        environment = environment._replace(modules=names)
    return _record(job, environment)


def _provide_image(
    job: Job, pause: Callable[[float], None], note: Callable[[str], None]
) -> Environment:
    from gpuferry.agent.env import image_environments

    known = recorded(job) or (recorded(job.sweep) if job.sweep else None)
    if known and image_environments.is_here(known):
        return _record(job, known)
    return _record(job, image_environments.provide(job, pause, note))


def _record(job: Job, environment: Environment) -> Environment:
    local_packages.describe(job)
    records.write(job.task.environment_record, environment._asdict())
    return environment


def _find_interpreter(name: str) -> str:
    import shutil

    path = shutil.which(Path.home() / os.path.expanduser(name) if "/" in name else name)
    if path is None:
        raise FerryError(
            f"{host_name()} has no Python at {name}",
            "--python with the interpreter's path on that host, or a version such as 3.11",
        )
    return str(path)
