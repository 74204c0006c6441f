"""The ways to place and start a job. Nothing outside this package asks which one is in use."""

from gpuferry.agent.errors import FerryError
from gpuferry.backends.base import Backend
from gpuferry.backends.hosts import HostBackend
from gpuferry.plan.config import Target

_SCHEDULERS = {"slurm": "Slurm", "k8s": "Kubernetes", "spark": "Spark"}


def connect(target: Target) -> Backend:
    """Start connecting to a target. The first call on the result waits for that."""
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
    return HostBackend(target)
