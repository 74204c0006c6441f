"""Which exact packages a request came to, and so which environment serves it.

A request is resolved once, and the answer is kept. The environment is keyed by that answer, so
differently worded requests can share one.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Sequence

from gpuferry.agent import files, records
from gpuferry.agent.environments import AGENT_VERSION, Environment
from gpuferry.agent.facts import glibc_version
from gpuferry.agent.plan import Stack
from gpuferry.agent.root import Root


def request_key(stack: Stack, preferred: Sequence[str]) -> str:
    request = stack._replace(uv=None, micromamba=None, preferred=list(preferred))
    return _key(records.to_json(request), sys.executable, AGENT_VERSION)


def known(root: Root, stack: Stack) -> Environment | None:
    preferred = list(stack.preferred)
    for asked_with in ([], preferred):
        found = records.read(root.resolutions / f"{request_key(stack, asked_with)}.json")
        fits = found and (asked_with == preferred or found["packages"] == preferred)
        if found and fits and os.path.exists(found["base"]):
            return records.from_json(Environment, {**found, "python": _python(root, found["key"])})
    return None


def record(root: Root, stack: Stack, version: str, base: str, packages: list[str]) -> Environment:
    key = _key(packages, list(stack.index_options), version, base)
    environment = Environment(_python(root, key), version, key, packages, base)
    name = f"{request_key(stack, stack.preferred)}.json"
    records.write(files.private_folder(root.resolutions) / name, environment._asdict())
    return environment


def is_built(environment: Environment) -> bool:
    python = Path(environment.python)
    return python.exists() and records.read(python.parents[1] / "ready.json") is not None


def _python(root: Root, key: str) -> str:
    return str(root.environments / key / "bin" / "python")


def _key(*parts: object) -> str:
    platform = (os.uname().machine, glibc_version())
    return files.digest_of(json.dumps([platform, *parts]).encode())[:20]
