"""Defines the facts about a host that plans rest on, and the findings of `doctor`."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system.processes import this_boot
from gpuferry.core.system.records import Json, from_json


class HostFacts(NamedTuple):
    processor: str
    glibc: str | None
    python: str
    gpus: Sequence[Gpu] = ()
    driver: str | None = None
    gpu_fault: str | None = None  # why NVIDIA hardware that seems to be there cannot be used
    slurm_login: bool = False
    network: str | None = None
    cluster: Json | None = None  # facts about the cluster, if this host gives access to one

    @classmethod
    def from_json(cls, record: Json) -> HostFacts:
        return from_json(cls, record)._replace(gpus=[Gpu.from_json(g) for g in record["gpus"]])


def glibc_version() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (ValueError, OSError):
        return None


def network_identity() -> str | None:
    """Return a value that is equal for two processes if they share the same `localhost`."""
    try:
        return f"{this_boot()}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return None


class Finding(NamedTuple):
    check: str
    status: str  # ok, warn, fail or skipped
    detail: str
    fix: str | None = None
