"""Finds the Python environment that a job has, or that its requirements resolve to.

Requirements are resolved once, and the result is saved. The environment is keyed by that result, so
differently worded requirements can share one. Its folder's name is the key and a number, which goes
up when the environment is retired, or has code that was compiled for other GPUs.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from gpuferry.agent.env import integrity
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import glibc_version
from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import Stack
from gpuferry.core.system import files, records

AGENT_VERSION = "{}.{}.{}".format(*sys.version_info)
FRAMEWORKS = ("tensorflow", "torch", "jax")

_FIELDS_OF_VERSION_1 = Stack._fields[: Stack._fields.index("uv_settings")]
_NOT_IN_KEYS = ("uv_settings", "toolchain", "activates", "overrides_activation", "refreshed_by")
_ABI = re.compile(r"((py)?torch|tensorflow|jaxlib|numpy)(==| @|-\d)")
_SEARCH_PATH = re.compile(r"C?PATH|\w*(LIBRARY|INCLUDE|PREFIX|CONFIG)_PATH")


class Environment(NamedTuple):
    python: str
    python_version: str | None = None
    key: str | None = None  # its folder's name, if ferry built it
    packages: Sequence[str] = ()
    base: str | None = None  # the interpreter that it is built on
    cuda_prefix: str | None = None  # a conda prefix with CUDA and cuDNN
    conda_packages: Sequence[str] = ()  # as NAME-VERSION-BUILD; also those of `cuda_prefix`
    modules: Sequence[str] = ()
    # The variables of its conda packages and compilers, which are applied with `merged`.
    variables: Mapping[str, str] = {}
    image: str | None = None  # the container's image file; `python` is then a path inside it
    apptainer: str | None = None  # the program that runs the image, once `modules` are loaded
    layer: str | None = None  # the folder with the packages installed on top of the image

    @property
    def prefix(self) -> Path:
        return Path(self.python).parents[1]

    @property
    def names(self) -> set[str]:
        return set(map(name_of, self.packages)) - {""}

    @property
    def abi(self) -> list[str]:
        """The packages against which other packages are compiled."""
        return [line for line in (*self.packages, *self.conda_packages) if _ABI.match(line)]

    @property
    def compiled_frameworks(self) -> list[str]:
        """The frameworks in `abi`, against which a package may compile GPU code."""
        return [line for line in self.abi if not line.startswith("numpy")]

    @property
    def frameworks(self) -> list[str]:
        """The frameworks among its packages that should compute on a GPU."""
        names = self.names
        if "tensorflow-cpu" in names:
            names -= {"tensorflow", "jax"}  # TensorFlow 2.12 requires JAX for its own use
        return [name for name in FRAMEWORKS if name in names]


def merged(under: Mapping[str, str], over: Mapping[str, str]) -> dict[str, str]:
    """Combine two sets of variables. In a search path, the folders of `over` come first."""
    result = {**under, **over}
    for name in filter(_SEARCH_PATH.fullmatch, over):
        folders = f"{over[name]}{os.pathsep}{under.get(name, '')}".split(os.pathsep)
        result[name] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return {name: value for name, value in result.items() if value or name not in over}


def recorded(job: Job) -> Environment | None:
    """Return the environment recorded in the job's folder, if it has been given one."""
    record = records.read(job.task.environment_record)
    return records.from_json(Environment, record) if record else None


def has_changed(root: Root, environment: Environment) -> bool:
    """Say whether a sealed environment is no longer as it was built, and if so retire it."""
    if not (environment.key and integrity.is_sealed(environment.prefix)):
        return False
    prefix = environment.prefix
    if integrity.is_any_audit_due(root) and integrity.retire_if_changed(root, prefix):
        return True
    return integrity.retire_if_purged(root, prefix, records.read_cache(prefix / "ready.json"))


def request_key(stack: Stack, preferred: Sequence[str]) -> str:
    request = stack._replace(uv=None, micromamba=None, preferred=list(preferred))
    fields = {  # a later field counts only if it is set, so that stored keys stay valid
        name: value
        for name, value in records.to_json(request).items()
        if name in _FIELDS_OF_VERSION_1 or (value and name not in _NOT_IN_KEYS)
    }
    if stack.conda_packages:  # conda chooses its builds by the driver
        fields["driver_cuda"] = stack.toolchain.driver_cuda
    return _key(fields, sys.executable, AGENT_VERSION, *_special_sources(stack))


def resolved(root: Root, stack: Stack) -> Environment | None:
    """Return the environment that the stack resolved to before, which may not be built."""
    preferred = list(stack.preferred)
    for asked_with in ([], preferred):
        found = records.read(root.resolutions / f"{request_key(stack, asked_with)}.json")
        fits = found and (asked_with == preferred or found["packages"] == preferred)
        is_fresh = found and stack.refreshed_by in (None, found.get("refreshed_by"))
        if found and fits and is_fresh and os.path.exists(found["base"]):
            return _current(root, stack, records.from_json(Environment, found))
    return None


def save_resolution(root: Root, stack: Stack, found: Environment) -> Environment:
    """Record what the stack has resolved to, and return it with the folder that it belongs in."""
    key = _key(
        *(list(found.packages), list(stack.index_options), found.python_version, found.base),
        *_special_sources(stack),
        *found.conda_packages,
    )
    environment = found._replace(python=_python(root, key), key=key)
    name = f"{request_key(stack, stack.preferred)}.json"
    record = {**environment._asdict(), "refreshed_by": stack.refreshed_by}
    records.write(files.private_folder(root.resolutions) / name, record)
    return _current(root, stack, environment)


def is_built(environment: Environment) -> bool:
    if (ready := records.read(environment.prefix / "ready.json")) is None:
        return False
    return all(map(os.path.exists, [environment.python, *ready.get("libraries", ())]))


def has_built(root: Root, stack: Stack) -> bool:
    """Say whether the stack has been resolved before, to an environment that is there."""
    known = resolved(root, stack)
    return known is not None and is_built(known)


def _current(root: Root, stack: Stack, resolution: Environment) -> Environment:
    """Point a resolution at its first folder that is neither retired nor built for other GPUs."""
    for number in itertools.count(1):
        folder = root.environments / f"{resolution.key}-{number}"
        ready, gpus = records.read_cache(folder / "ready.json"), set(stack.toolchain.targets)
        fits = gpus <= set(ready.get("compiled_for", gpus))
        if fits and not integrity.retire_if_purged(root, folder, ready):
            break
    python, variables = _python(root, folder.name), ready.get("variables", {})
    return resolution._replace(key=folder.name, python=python, variables=variables)


def _special_sources(stack: Stack) -> list[object]:
    """Return the settings, usually none, that can change which package a name and version mean."""
    channels = stack.conda_packages and stack.conda_packages.channels
    return list(filter(None, [stack.uv_settings, stack.indexes.guards_names, channels]))


def _python(root: Root, key: str) -> str:
    return str(root.environments / key / "bin" / "python")


def _key(*parts: object) -> str:
    platform = (os.uname().machine, glibc_version())
    return files.digest_of(json.dumps([platform, *parts]).encode())[:20]
