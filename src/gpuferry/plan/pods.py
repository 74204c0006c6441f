"""Reads the Kubernetes settings of a target in `config.toml`, and finds its namespace."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import homes
from gpuferry.plan.units import parse_duration, parse_size

KEYS = ("volume", "volume-size", "storage-class", "hold", "tolerations", "gpu-label", "patch")
TOLERATION = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")

_PREFIX = "k8s:"
_CONTEXTS = '--output=jsonpath={range .contexts[*]}{.name}{"\\t"}{.context.namespace}{"\\n"}{end}'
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
    """How a Kubernetes target's pods and volume are made."""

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


def with_namespace(address: str) -> str:
    """Add a bare context's default namespace, so that its jobs are found after that changes."""
    if not address.startswith(_PREFIX):
        return address
    namespace = _default_namespaces().get(address.removeprefix(_PREFIX))
    if namespace == "" and "KUBERNETES_SERVICE_HOST" not in os.environ:  # a pod's is its own
        namespace = "default"
    return f"{address}/{namespace}" if namespace else address


def _default_namespaces() -> dict[str, str]:
    """Return each context's namespace. kubectl is asked again only when a kubeconfig changes."""
    versions = []
    for name in (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep):
        with suppress(OSError):
            info = os.stat(os.path.expanduser(name))
            versions.append([name, info.st_ino, info.st_size, info.st_ctime_ns])
    path = homes.cache_folder() / "hosts" / "k8s-contexts.json"
    if (known := records.read_cache(path)).get("kubeconfig") == versions:
        return dict(known["namespaces"])
    import subprocess

    namespaces: dict[str, str] = {}
    with suppress(OSError, subprocess.CalledProcessError):  # connecting says what is wrong
        command = ["kubectl", "config", "view", _CONTEXTS]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        namespaces = dict(re.findall(r"(.+)\t(.*)", listing))
        files.private_folder(path.parent)
        records.write(path, {"kubeconfig": versions, "namespaces": namespaces})
    return namespaces


def read(key: str, value: Any, base: Path) -> Any:
    """Check and convert the value of one of `KEYS`. Paths are relative to `base`."""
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
