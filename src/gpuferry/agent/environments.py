"""The Python that a job runs in: the user's, the agent's own, or one that is built for it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from gpuferry.agent import local_packages, records, seals
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job
from gpuferry.agent.naming import host_name
from gpuferry.agent.root import Root

AGENT_VERSION = "{}.{}.{}".format(*sys.version_info)


class Environment(NamedTuple):
    python: str
    python_version: str | None = None
    key: str | None = None  # its folder's name, if ferry built it
    packages: Sequence[str] = ()
    base: str | None = None  # the interpreter that it is built on
    cuda_prefix: str | None = None  # a conda prefix with CUDA and cuDNN
    conda_packages: Sequence[str] = ()  # exactly what is in it
    modules: Sequence[str] = ()

    @property
    def prefix(self) -> Path:
        return Path(self.python).parents[1]


def recorded(job: Job) -> Environment | None:
    record = records.read(job.task.environment_record)
    return records.from_json(Environment, record) if record else None


def has_changed(root: Root, environment: Environment) -> bool:
    """Say whether a sealed environment is no longer as it was built, and if so retire it."""
    if not (environment.key and seals.is_sealed(environment.prefix)):
        return False
    if seals.is_any_audit_due(root):
        return seals.retire_if_changed(root, environment.prefix)
    return seals.is_retired(environment.prefix)


def takes_building(job: Job) -> bool:
    """Whether `provide` has real work to do."""
    from gpuferry.agent import resolutions

    stack = job.plan.stack
    if recorded(job) or stack.interpreter or not stack.uv:
        return False
    known = resolutions.known(job.root, stack)
    return not (known and resolutions.is_built(known))


def provide(job: Job, pause: Callable[[float], None], note: Callable[[str], None]) -> Environment:
    """The job's environment, built if need be, and recorded with the job."""
    if (environment := recorded(job)) and _still_serves(job.root, environment):
        return environment
    stack = job.plan.stack
    of_sweep = recorded(job.sweep) if job.sweep else None
    installs_own = any(package.build_key for package in stack.local_packages)
    if of_sweep and not installs_own and not has_changed(job.root, of_sweep):
        environment = of_sweep
    elif stack.interpreter:
        environment = Environment(_find_interpreter(stack.interpreter))
    elif stack.uv:
        from gpuferry.agent import building

        environment = building.provide(job, stack.uv, pause, note)
    else:
        environment = Environment(sys.executable, AGENT_VERSION)
    if job.plan.modules:
        from gpuferry.agent import site_modules

        names = site_modules.resolve(job.plan.modules, job.plan.cuda, job.plan.cudnn)
        environment = environment._replace(modules=names)
    local_packages.describe(job)
    records.write(job.task.environment_record, environment._asdict())
    return environment


def _still_serves(root: Root, environment: Environment) -> bool:
    # A node may lack the interpreter on which the login node has built it.
    return os.path.exists(environment.python) and not has_changed(root, environment)


def _find_interpreter(name: str) -> str:
    import shutil

    path = shutil.which(Path.home() / os.path.expanduser(name) if "/" in name else name)
    if path is None:
        raise FerryError(
            f"{host_name()} has no Python at {name}",
            "--python with the interpreter's path on that host, or a version such as 3.11",
        )
    return str(path)
