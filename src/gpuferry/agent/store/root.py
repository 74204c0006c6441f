"""The folder in which ferry keeps everything on a host."""

from __future__ import annotations

from pathlib import Path


class Root:
    """The paths under ferry's root, which several hosts may share over a network filesystem."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.agents = path / "agents"
        self.jobs = path / "jobs"
        self.store = path / "store"
        self.partial = path / "partial"
        self.uploads = path / "uploads"
        self.origins = path / "origins"
        self.data = path / "data"
        self.prefetched = path / "spares"
        self.caches = path / "caches"
        self.environments = path / "environments"
        self.images = path / "images"
        self.resolutions = path / "resolutions"
        self.gpu_proofs = path / "proofs"
        self.tools = path / "tools"
        self.uv_cache = path / "uv-cache"
        self.queues = path / "queues"
        self.slurm = path / "slurm"
        self.kubernetes = path / "kubernetes"
        self.node_facts = path / "sightings"
        self.pins = path / "pins"
        self.cleaned = path / "cleaned"
        self.locks = path / "claims"
        self.error_log = path / "errors.log"

    def tool(self, name: str, digest: str) -> Path:
        """Return the place of a program that the client has sent."""
        return self.tools / digest[:16] / name
