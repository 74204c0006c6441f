"""Where the client keeps its configuration and state."""

import os
from pathlib import Path


def config_file() -> Path:
    return _folder("config") / "config.toml"


def state_folder() -> Path:
    """For what is worth keeping: the index of jobs."""
    return _folder("state")


def cache_folder() -> Path:
    """For what only saves time."""
    return _folder("cache")


def _folder(kind: str) -> Path:
    if home := os.environ.get("FERRY_HOME"):
        top = Path(home).expanduser().absolute()
        return top if kind == "config" else top / kind
    import platformdirs

    folder: Path = getattr(platformdirs, f"user_{kind}_path")("gpuferry")
    return folder
