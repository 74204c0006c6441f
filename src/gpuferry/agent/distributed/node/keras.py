"""Chooses the Keras that a script gets under a distribution strategy."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Callable, Mapping

from gpuferry.agent.env import tools
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import launch
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.topology import (
    KERAS,
    LEGACY_KERAS,
    LEGACY_KERAS_NOTE,
    MENDED_KERAS,
    TF_KERAS,
    Topology,
    keras_3_refusal,
)
from gpuferry.core.system.errors import FerryError

_LISTER = (
    "import os, sys; "
    "print(*(n for p in sys.path if os.path.isdir(p) for n in os.listdir(p) if 'keras' in n))"
)


def variables_for(
    job: Job, environment: Environment, note: Callable[[str], None]
) -> dict[str, str]:
    """Return the variables that choose or patch Keras. Raise if training would fail or be wrong."""
    topology = job.plan.shape
    if not (topology and topology.keras):
        return {}
    versions = _versions(job, environment)
    if versions.get("keras", (2,)) < (3,):
        return {}
    if topology.keras == TF_KERAS:
        setting = job.plan.variables.get(LEGACY_KERAS, os.environ.get(LEGACY_KERAS, ""))
        if setting.lower() in ("1", "true"):
            return {}
        if "tf_keras" in versions and LEGACY_KERAS not in job.plan.variables:
            note(LEGACY_KERAS_NOTE)
            return {LEGACY_KERAS: "1"}
    return _for_keras_3(topology, versions)


def _for_keras_3(topology: Topology, versions: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    if topology.servers and topology.keras == KERAS:
        raise keras_3_refusal()
    way_out = "tf.keras in the script, and tf_keras in its environment"
    if topology.servers:
        raise FerryError(keras_3_refusal().message, way_out)
    if not topology.keras_fits:
        return {}
    if not MENDED_KERAS[0] <= versions["keras"] <= MENDED_KERAS[1]:
        present, oldest, newest = (f"{v[0]}.{v[1]}" for v in (versions["keras"], *MENDED_KERAS))
        raise FerryError(
            f"Keras {present} cannot `fit` on several workers; ferry mends {oldest} to {newest}",
            f"--with 'keras=={newest}.*', or {way_out}",
        )
    return {"FERRY_MEND_KERAS": "1"}


def _versions(job: Job, environment: Environment) -> dict[str, tuple[int, ...]]:
    listing = " ".join(environment.packages)
    if not environment.key:
        attempt = job.task.last_attempt()
        lister = launch.prepare(job, attempt, environment, {}, ["-c", _LISTER])
        if environment.image:  # run in /, since the working copy may not exist yet
            lister = launch.contained(job, environment, lister._replace(folder=Path("/")))
        command, _, variables, _ = lister
        listing = tools.run(command, variables, Path("/"), lambda: None)
    found = re.findall(r"(?<!\S)(tf[-_]keras|keras)(?:==|-)(\d+)\.(\d+)", listing)
    return {name.replace("-", "_"): (int(major), int(minor)) for name, major, minor in found[::-1]}
