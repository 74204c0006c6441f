"""What planning needs to know about a host. Nothing here changes from minute to minute."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, Sequence

from gpuferry.agent.gpus.model import Gpu
from gpuferry.agent.gpus.reading import read_gpus
from gpuferry.agent.processes import this_boot
from gpuferry.agent.records import Json, from_json, to_json

_SLURM_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/usr/local/etc/slurm.conf",
)


class HostFacts(NamedTuple):
    processor: str
    glibc: str | None
    python: str
    gpus: Sequence[Gpu] = ()
    driver: str | None = None
    gpu_fault: str | None = None  # why NVIDIA hardware that seems to be there cannot be used
    slurm_login: bool = False
    network: str | None = None
    cluster: Json | None = None  # for a login node: what is behind it

    @classmethod
    def from_json(cls, record: Json) -> HostFacts:
        return from_json(cls, record)._replace(gpus=[Gpu.from_json(g) for g in record["gpus"]])


def gather() -> HostFacts:
    report = read_gpus()
    configurations = (os.environ.get("SLURM_CONF", ""), *_SLURM_CONFIGURATIONS)
    return without_gpus()._replace(
        gpus=[
            gpu._replace(memory_used_mib=None, load_percent=None, processes=())
            for gpu in report.gpus
        ],
        driver=report.driver,
        gpu_fault=report.fault,
        slurm_login="SLURM_JOB_ID" not in os.environ and any(map(os.path.exists, configurations)),
        network=network_identity(),
    )


def without_gpus() -> HostFacts:
    return HostFacts(os.uname().machine, glibc_version(), "{}.{}.{}".format(*sys.version_info))


def of_cluster(cluster: Json) -> Json:
    """Of a machine whose jobs run on others."""
    record: Json = to_json(without_gpus()._replace(cluster=cluster))
    return record


def glibc_version() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (ValueError, OSError):
        return None


def network_identity() -> str | None:
    """Equal for two processes that mean the same thing by `localhost`."""
    try:
        return f"{this_boot()}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return None
