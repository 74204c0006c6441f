"""The record of the Python environment that a job runs in."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple, Sequence

from gpuferry.agent.env import seals
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system import records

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
