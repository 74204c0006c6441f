"""Picks the backend for a target's address."""

from typing import TYPE_CHECKING

from gpuferry.core.model.plan import KUBERNETES, SLURM, SPARK
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.link.link import Link
from gpuferry.link.ssh import SshTransport
from gpuferry.link.transport import LocalTransport, Transport
from gpuferry.plan.config import LOCAL, PREFIXES, Target

if TYPE_CHECKING:
    from gpuferry.backends.base import Backend


def connect(target: Target) -> "Backend":
    """Start connecting to a target. The backend's first call waits for the connection.

    Backends are imported late, while the link comes up.
    """
    if target.scheduler == SLURM:
        link = Link(_login_transport(target), target.root)
        from gpuferry.backends.slurm.backend import SlurmBackend

        return SlurmBackend(link)
    if target.scheduler == KUBERNETES:
        from gpuferry.backends.kubernetes.holder import HolderTransport

        holder = HolderTransport(target, target.address.removeprefix(PREFIXES[KUBERNETES]))
        link = Link(holder, holder.site.root)
        from gpuferry.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(link, holder)
    if target.scheduler == SPARK:
        if not (master := target.address.removeprefix(PREFIXES[SPARK])):
            raise UsageError("spark: names no master", "spark:yarn, or spark:spark://HOST:7077")
        link = Link(_transport(target.via or LOCAL), target.root)
        from gpuferry.backends.spark import SparkBackend

        return SparkBackend(link, f"spark:{master}" if master.startswith("//") else master)
    link = Link(_transport(target.address), target.root)
    from gpuferry.backends.hosts import HostBackend

    return HostBackend(link, target.ignore_processes)


def _login_transport(target: Target) -> Transport:
    login = target.address.removeprefix(PREFIXES[SLURM])
    if not login or "," in login:
        raise UsageError(
            f"{target.address} names no single login node", "slurm:HOST, or slurm:local"
        )
    transport = _transport(LOCAL if login.lower() == LOCAL else login)
    transport.agent_may_linger = False  # leave no idle agent on a shared login node
    return transport


def _transport(address: str) -> Transport:
    if "," in address:
        raise FerryError(
            f"this command takes one host, and {address} is a pool",
            f"--on {address.partition(',')[0]}",
        )
    return LocalTransport() if address == LOCAL else SshTransport(address)
