"""Reads the user's `config.toml`, and a project's `ferry.toml` or `[tool.ferry]`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuferry.core.model.gpu import PROCESS_NAME_BYTES
from gpuferry.core.model.plan import HOST, KUBERNETES, SLURM, SPARK
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import homes, textfiles
from gpuferry.plan.options import BY_NAME, OPTIONS
from gpuferry.plan.units import parse_capability, parse_driver, parse_duration, parse_size
from gpuferry.plan.values import Origin

LOCAL = "local"
DEFAULT_ROOT = "~/.gpuferry"

_POD_KEYS = (
    *("volume", "volume-size", "storage-class", "hold", "holder-resources"),
    *("tolerations", "gpu-label", "gpu-resource", "patch"),
)
_CLUSTER_KEYS = ("driver", "capability", "whole-nodes")
_TARGET_KEYS = ("root", "allowed-gpu-ids", "ignore-processes", *_CLUSTER_KEYS, *_POD_KEYS)
_NO_ORIGIN = Origin(Path(), Path())  # for values that are not paths

TOLERATION = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")
PREFIXES = {SLURM: "slurm:", KUBERNETES: "k8s:", SPARK: "spark:"}  # of their targets' addresses
_CONTEXTS = '--output=jsonpath={range .contexts[*]}{.name}{"\\t"}{.context.namespace}{"\\n"}{end}'
_SHORTEST_HOLD_S = 10
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_RESOURCE_NAME = r"([a-z0-9.-]+/)?[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?"
_QUANTITY = r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[mkMGTPE]|[eE]\d+)?"
_POD_SETTING_FORMS = {
    "volume": (_OBJECT_NAME, "false, or the name of a PersistentVolumeClaim"),
    "storage-class": (_OBJECT_NAME, "the name of a StorageClass"),
    "gpu-label": (r"[\w./-]+", "the key of a node label"),
    "gpu-resource": (_RESOURCE_NAME, "the name of a resource, such as nvidia.com/mig-1g.10gb"),
    "queue": (r"\S+", "the name of a queue"),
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
    image: str | None = None  # also a job option; kept here for commands that take no options
    volume_size: int = 50 * 1024  # MiB, of the volume that ferry claims
    storage_class: str | None = None
    queue: str | None = None  # also an option, like `image`
    gpu_resource: str = "nvidia.com/gpu"
    # Pairs of a resource's name and its quantity. A dict would make a target unhashable.
    holder_resources: Sequence[tuple[str, str]] = ()


class Target(NamedTuple):
    """Where jobs run: a host, a pool or a cluster, with its settings from `config.toml`."""

    name: str  # as the user calls it
    address: str  # `local`, an ssh destination, or whatever else `--on` takes
    root: str = DEFAULT_ROOT
    allowed_gpu_ids: Sequence[int] | None = None
    # Assumed for a cluster's nodes until a job has reported the real values:
    driver: str | None = None
    capability: str | None = None
    via: str | None = None  # the address of Spark's edge host
    pods: PodSettings = PodSettings()
    ignore_processes: Sequence[str] = ()  # names of processes that do not make a GPU busy
    whole_nodes: bool = False  # Slurm gives a job whole nodes, and their GPUs are not asked for

    @property
    def place(self) -> tuple[str, str]:
        """Return a key that is equal for two targets with the same job folders."""
        return " ".join(filter(None, (self.address, self.via, self.pods.volume or None))), self.root

    @property
    def scheduler(self) -> str:
        named = (name for name, prefix in PREFIXES.items() if self.address.startswith(prefix))
        return next(named, HOST)

    @property
    def is_pool(self) -> bool:
        return "," in self.address and ":" not in self.address.partition(",")[0]


class UserConfig:
    """The user's `config.toml`, which names targets and gives each its default options."""

    def __init__(self) -> None:
        self._path = homes.config_file()
        content = textfiles.read_toml(self._path) if self._path.exists() else {}
        _check_keys(content, ("default", "targets"), self._path)
        self.default: str = content.get("default", LOCAL)
        self._targets: dict[str, Json] = content.get("targets", {})
        with _errors_at(self._path, "default"):
            if not isinstance(self.default, str):
                raise UsageError("it must be a target's name, in quotes")
        with _errors_at(self._path, "targets"):
            entries = self._targets.values() if isinstance(self._targets, dict) else [None]
            if not all(isinstance(entry, dict) for entry in entries):
                raise UsageError("each target needs a table of its own", "[targets.NAME]")
        for entry in self._targets.values():
            _check_keys(entry, (*BY_NAME, *_TARGET_KEYS), self._path)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([LOCAL, *self._targets]))

    def target(self, name: str, via: str | None = None) -> Target:
        address, entries = self._follow(name)
        settings = {key: value for entry in entries for key, value in entry.items()}
        root, allowed = settings.get("root", DEFAULT_ROOT), settings.get("allowed-gpu-ids")
        with _errors_at(self._path, "root"):
            if not isinstance(root, str) or not root or "$" in root:
                raise UsageError("it must be a path, in which only ~ is expanded")
        with _errors_at(self._path, "allowed-gpu-ids"):
            if allowed is not None and allowed != []:
                allowed = BY_NAME["gpu-ids"].read(allowed, _NO_ORIGIN)
        with _errors_at(self._path, "ignore-processes"):
            ignored = _read_process_names(settings.get("ignore-processes", []))
        nodes: Json = {}
        for key, parse in (("driver", parse_driver), ("capability", parse_capability)):
            with _errors_at(self._path, key):
                nodes[key] = parse(str(settings[key])) if key in settings else None
        with _errors_at(self._path, "whole-nodes"):
            nodes["whole_nodes"] = settings.get("whole-nodes", False)
            if not isinstance(nodes["whole_nodes"], bool):
                raise UsageError("it must be true or false", "whole-nodes = true")
        for_pods = {}
        for key in settings.keys() & {*_POD_KEYS, "image", "queue"}:
            with _errors_at(self._path, key):
                value = _read_pod_setting(key, settings[key], self._path.parent)
                for_pods[key.replace("-", "_")] = value
        address = with_namespace(address)
        target = Target(name, address, root, None if allowed is None else tuple(allowed))
        target = target._replace(pods=PodSettings(**for_pods), ignore_processes=ignored, **nodes)
        with _errors_at(self._path, "via"):
            via = via or (
                BY_NAME["via"].read(settings["via"], _NO_ORIGIN) if "via" in settings else None
            )
        if via and target.scheduler == SPARK:  # the job's folder is on the edge host
            edge, entries = self._follow(via)
            roots = [entry["root"] for entry in (*entries, settings) if "root" in entry]
            target = target._replace(via=edge, root=str(roots[-1]) if roots else root)
        return target

    def members(self, target: Target, within: Sequence[str] = ()) -> list[Target]:
        """Return the hosts of a pool, each once, or only `target` if it is no pool."""
        if not target.is_pool:
            return [target]
        names = [name for name in map(str.strip, target.address.split(",")) if name not in within]
        hosts = [
            host
            for name in filter(None, names)
            for host in self.members(self.target(name), [*within, name])
        ]
        if not hosts:
            raise UsageError(f"{target.name} names no host")
        if target.root != DEFAULT_ROOT:
            hosts = [host._replace(root=target.root) for host in hosts]
        if target.allowed_gpu_ids is not None:
            allowed = target.allowed_gpu_ids
            hosts = [
                host._replace(allowed_gpu_ids=allowed) if host.allowed_gpu_ids is None else host
                for host in hosts
            ]
        ignored = target.ignore_processes
        hosts = [h._replace(ignore_processes=(*h.ignore_processes, *ignored)) for h in hosts]
        return list({host.address: host for host in hosts}.values())

    def layers(self, name: str, project: Path) -> list[Json]:
        """Return the options that a target's entries give, the weakest first."""
        return [
            _read_options({k: v for k, v in entry.items() if k in BY_NAME}, self._path, project)
            for entry in self._follow(name)[1]
        ]

    def _follow(self, name: str) -> tuple[str, list[Json]]:
        """Resolve a name to an address, and return the entries on the way.

        A host's own entry applies whichever name leads to it.
        """
        seen: list[str] = []
        while name in self._targets and name not in seen:
            seen.append(name)
            with _errors_at(self._path, "on"):
                on = self._targets[name].get("on", name)
                name = BY_NAME["on"].read(on, _NO_ORIGIN)
        if (host := name.rpartition("@")[2]) in self._targets and host not in seen:
            seen.append(host)
        name = LOCAL if name.lower() == LOCAL else name
        return name, [self._targets[entry] for entry in reversed(seen)]


def project_layer(project: Path, user: UserConfig) -> Json:
    """Return the options that the project's own file gives."""
    path, table = _project_table(project)
    for_targets = [*_TARGET_KEYS, *(o.name for o in OPTIONS if not o.in_project_file)]
    for key in table.keys() & for_targets:
        raise UsageError(
            f"{textfiles.where(path, key)}: `{key}` belongs to a target, not a project",
            f"put it under [targets.NAME] in {homes.config_file()}",
        )
    _check_keys(table, BY_NAME, path)
    layer = _read_options(table, path, project, confined=True)
    # Otherwise a cloned project could send itself, and your secrets, anywhere.
    if "on" in layer and layer["on"] not in user.names:
        raise UsageError(
            f"{textfiles.where(path, layer['on'])}: a project may name only your configured "
            f"targets, and {layer['on']} is not one",
            f"add {_entry_for(layer['on'])} to {homes.config_file()}",
        )
    return layer


def _entry_for(on: str) -> str:
    if re.fullmatch(r"[\w-]+", on):
        return f"[targets.{on}]"
    return f'[targets.NAME] with on = "{on}"'


def _project_table(project: Path) -> tuple[Path, Json]:
    own, shared = project / "ferry.toml", project / "pyproject.toml"
    table: Any = {}
    if shared.exists():
        table = textfiles.read_toml(shared).get("tool", {}).get("ferry", {})
    if not isinstance(table, dict):
        raise UsageError(f"{textfiles.where(shared, 'ferry')}: tool.ferry must be a table")
    if not own.exists():
        return shared, table
    if table:
        raise UsageError(f"both {own} and [tool.ferry] in {shared.name} set options", "keep one")
    return own, textfiles.read_toml(own)


def _read_options(table: Json, path: Path, project: Path, *, confined: bool = False) -> Json:
    layer = {}
    for key, value in table.items():
        with _errors_at(path, key):
            layer[BY_NAME[key].field] = BY_NAME[key].read(value, Origin(project, project, confined))
    return layer


def _check_keys(table: Json, known: Collection[str], path: Path) -> None:
    for key in table:
        if key not in known:
            import difflib

            nearest = difflib.get_close_matches(key.lower().replace("_", "-"), known, 1, 0.5)
            hint = f"`{nearest[0]}`" if nearest else f"one of {', '.join(known)}"
            raise UsageError(f"{_line_of(path, key)}: unknown key `{key}`", hint)


@contextmanager
def _errors_at(path: Path, key: str) -> Iterator[None]:
    """Add the file, line and key to a usage error that is raised in the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{_line_of(path, key)}: {key}: {error.message}", error.hint) from None


def _line_of(path: Path, key: str) -> str:
    text = textfiles.read_text(path)
    section = max(text.find("[tool.ferry"), 0)
    match = re.compile(rf"^[^#=\n]*\b{re.escape(key)}\b", re.MULTILINE).search(text, section)
    line = f", line {text.count(chr(10), 0, match.end()) + 1}" if match else ""
    return textfiles.shown(path) + line


def with_namespace(address: str) -> str:
    """Add a bare context's default namespace, so that jobs are found if the default changes."""
    if not address.startswith(PREFIXES[KUBERNETES]):
        return address
    namespace = _default_namespaces().get(address.removeprefix(PREFIXES[KUBERNETES]))
    # Inside a pod, the default is the pod's own namespace.
    if namespace == "" and "KUBERNETES_SERVICE_HOST" not in os.environ:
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
    with suppress(OSError, subprocess.CalledProcessError):  # connecting reports the error
        command = ["kubectl", "config", "view", _CONTEXTS]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        namespaces = dict(re.findall(r"(.+)\t(.*)", listing))
        files.private_folder(path.parent)
        records.write(path, {"kubeconfig": versions, "namespaces": namespaces})
    return namespaces


def _read_process_names(value: Any) -> tuple[str, ...]:
    """Return the names as Linux keeps them, so that the paths which nvidia-smi prints match too."""
    names = []
    for item in value if isinstance(value, list) else [value]:
        name = item.rpartition("/")[2].strip() if isinstance(item, str) else ""
        if not name or re.search("[,*?]", name):
            raise UsageError(f"{item!r} is not the name of one program", '["ollama", "blender"]')
        names.append(name.encode()[:PROCESS_NAME_BYTES].decode(errors="replace"))
    return tuple(names)


def _read_pod_setting(key: str, value: Any, base: Path) -> Any:
    """Check and convert the value of one of `_POD_KEYS`. Paths are relative to `base`."""
    if key == "volume" and value is False:
        return False
    if key == "volume-size":
        return parse_size(str(value))
    if key == "hold":
        seconds = parse_duration(str(value), likely_units=("hours", "days"))
        if seconds < _SHORTEST_HOLD_S:
            raise UsageError("that is too short to fetch anything", '"3d"')
        return seconds
    if key == "holder-resources":
        return _read_resources(value)
    if key == "tolerations":
        items = value if isinstance(value, list) else [value]
        for item in items:
            if not (isinstance(item, str) and TOLERATION.fullmatch(item)):
                hint = '["dedicated=gpu:NoSchedule"], as `kubectl taint` spells a taint'
                raise UsageError(f"{item!r} is not KEY[=VALUE][:EFFECT]", hint)
        return tuple(items)
    pattern, what = _POD_SETTING_FORMS[key]
    if not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise UsageError(f"it must be {what}, in quotes")
    return str(base / os.path.expanduser(value)) if key == "patch" else value


def _read_resources(value: Any) -> tuple[tuple[str, str], ...]:
    hint = '{ cpu = "250m", memory = "512Mi" }'
    if not isinstance(value, dict):
        raise UsageError("it must be a table of resources", hint)
    for name, quantity in value.items():
        if not (re.fullmatch(_RESOURCE_NAME, name) and re.fullmatch(_QUANTITY, str(quantity))):
            raise UsageError(f"{name} = {quantity!r} is not a resource with its quantity", hint)
    return tuple((name, str(quantity)) for name, quantity in value.items())
