"""What a target's entry in `config.toml` says about its pods."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuferry.agent.errors import UsageError
from gpuferry.plan.units import parse_duration, parse_size

KEYS = ("volume", "volume-size", "storage-class", "hold", "tolerations", "gpu-label", "patch")
TOLERATION = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")

_SHORTEST_HOLD_S = 10
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_NAMES = {
    "volume": (_OBJECT_NAME, "false, or the name of a PersistentVolumeClaim"),
    "storage-class": (_OBJECT_NAME, "the name of a StorageClass"),
    "gpu-label": (r"[\w./-]+", "the key of a node label"),
    "image": (r"\S+", "the name of an image"),
    "patch": (r".+", "the path of a YAML file"),
}


class PodSettings(NamedTuple):
    # A claim that all pods mount. With None, ferry claims a volume for the holder alone, and with
    # False the holder uses its scratch disk.
    volume: str | Literal[False] | None = None
    hold: float = 7 * 86400  # seconds for which an unused holder stays
    tolerations: Sequence[str] = ()
    gpu_label: str = "nvidia.com/gpu.product"
    patch: str | None = None
    image: str | None = None  # also an option; here for commands that take none
    volume_size: int = 50 * 1024  # MiB, of the volume that ferry claims
    storage_class: str | None = None


def read(key: str, value: Any, base: Path) -> Any:
    if key == "volume" and value is False:
        return False
    if key == "volume-size":
        return parse_size(str(value))
    if key == "hold":
        if (
            seconds := parse_duration(str(value), likely_units=("hours", "days"))
        ) < _SHORTEST_HOLD_S:
            raise UsageError("that is too short to fetch anything", '"3d"')
        return seconds
    if key == "tolerations":
        items = value if isinstance(value, list) else [value]
        for item in items:
            if not (isinstance(item, str) and TOLERATION.fullmatch(item)):
                hint = '["dedicated=gpu:NoSchedule"], as `kubectl taint` spells a taint'
                raise UsageError(f"{item!r} is not KEY[=VALUE][:EFFECT]", hint)
        return tuple(items)
    pattern, what = _NAMES[key]
    if not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise UsageError(f"it must be {what}, in quotes")
    return str(base / os.path.expanduser(value)) if key == "patch" else value
