"""Which exact packages a request came to, and so which environment serves it.

A request is resolved once, and the answer is kept. The environment is keyed by that answer, so
differently worded requests can share one. Its folder's name is the key and a number, which goes up
when the environment is retired.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
from typing import Sequence

from gpuferry.agent.env import seals
from gpuferry.agent.env.environments import AGENT_VERSION, Environment
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import glibc_version
from gpuferry.core.model.plan import Stack
from gpuferry.core.system import files, records


def request_key(stack: Stack, preferred: Sequence[str]) -> str:
    request = stack._replace(uv=None, micromamba=None, preferred=list(preferred))
    return _key(records.to_json(request), sys.executable, AGENT_VERSION)


def known(root: Root, stack: Stack) -> Environment | None:
    preferred = list(stack.preferred)
    for asked_with in ([], preferred):
        found = records.read(root.resolutions / f"{request_key(stack, asked_with)}.json")
        fits = found and (asked_with == preferred or found["packages"] == preferred)
        if found and fits and os.path.exists(found["base"]):
            return _current(root, records.from_json(Environment, found))
    return None


def record(root: Root, stack: Stack, version: str, base: str, packages: list[str]) -> Environment:
    key = _key(packages, list(stack.index_options), version, base)
    environment = Environment(_python(root, key), version, key, packages, base)
    name = f"{request_key(stack, stack.preferred)}.json"
    records.write(files.private_folder(root.resolutions) / name, environment._asdict())
    return _current(root, environment)


def is_built(environment: Environment) -> bool:
    is_ready = records.read(environment.prefix / "ready.json") is not None
    return is_ready and os.path.exists(environment.python)


def _current(root: Root, resolved: Environment) -> Environment:
    names = (f"{resolved.key}-{number}" for number in itertools.count(1))
    name = next(name for name in names if not seals.is_retired(root.environments / name))
    return resolved._replace(key=name, python=_python(root, name))


def _python(root: Root, key: str) -> str:
    return str(root.environments / key / "bin" / "python")


def _key(*parts: object) -> str:
    platform = (os.uname().machine, glibc_version())
    return files.digest_of(json.dumps([platform, *parts]).encode())[:20]
