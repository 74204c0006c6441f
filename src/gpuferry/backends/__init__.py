"""The ways to place and start a job. Nothing outside this package asks which one is in use."""

from typing import TYPE_CHECKING

from gpuferry.agent.errors import FerryError
from gpuferry.link.link import Link
from gpuferry.link.ssh import SshTransport
from gpuferry.link.transport import LocalTransport, Transport
from gpuferry.plan.config import LOCAL, Target

if TYPE_CHECKING:
    from gpuferry.backends.base import Backend

_SCHEDULERS = {"slurm": "Slurm", "k8s": "Kubernetes", "spark": "Spark"}


def connect(target: Target) -> "Backend":
    """Start connecting to a target. The first call on the result waits for that."""
    link = Link(_transport(target), target.root)
    from gpuferry.backends.hosts import HostBackend  # while the link comes up

    return HostBackend(link)


def _transport(target: Target) -> Transport:
    scheme, colon, _ = target.address.partition(":")
    if colon and scheme in _SCHEDULERS:
        raise FerryError(
            f"this version of ferry cannot run on {_SCHEDULERS[scheme]}",
            "--on local, or an ssh destination",
        )
    if "," in target.address:
        raise FerryError(
            f"this version of ferry cannot choose among the hosts {target.address}",
            f"--on {target.address.partition(',')[0]}",
        )
    return LocalTransport() if target.address == LOCAL else SshTransport(target.address)
