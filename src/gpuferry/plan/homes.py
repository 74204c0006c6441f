"""Finds the folders in which the client keeps its configuration, state and cache."""

import os
import sys
from pathlib import Path

_XDG = {
    "config": ("XDG_CONFIG_HOME", "~/.config"),
    "state": ("XDG_STATE_HOME", "~/.local/state"),
    "cache": ("XDG_CACHE_HOME", "~/.cache"),
}


def config_file() -> Path:
    return _folder("config") / "config.toml"


def state_folder() -> Path:
    """Return the folder for lasting state, such as the index of jobs."""
    return _folder("state")


def cache_folder() -> Path:
    """Return the folder for caches, which are safe to delete."""
    return _folder("cache")


def _folder(kind: str) -> Path:
    if home := os.environ.get("FERRY_HOME"):
        top = Path(home).expanduser().absolute()
        return top if kind == "config" else top / kind
    if sys.platform == "linux":  # the same rule as in platformdirs, which is slow to import
        variable, usual = _XDG[kind]
        chosen = os.environ.get(variable, "").strip()
        return Path(chosen if os.path.isabs(chosen) else os.path.expanduser(usual), "gpuferry")
    import platformdirs

    folder: Path = getattr(platformdirs, f"user_{kind}_path")("gpuferry")
    return folder
