"""The user's `config.toml`, and a project's `ferry.toml` or `[tool.ferry]`."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import homes, pods, textfiles
from gpuferry.plan.options import BY_NAME, OPTIONS
from gpuferry.plan.pods import PodSettings
from gpuferry.plan.units import parse_capability, parse_driver
from gpuferry.plan.values import Origin

LOCAL = "local"
DEFAULT_ROOT = "~/.gpuferry"

_TARGET_KEYS = ("root", "allowed-gpu-ids", "driver", "capability", *pods.KEYS)
_NOWHERE = Origin(Path(), Path())  # for values that are not paths


class Target(NamedTuple):
    name: str  # as the user calls it
    address: str  # `local`, an ssh destination, or whatever else `--on` takes
    root: str = DEFAULT_ROOT
    allowed_gpu_ids: Sequence[int] | None = None
    # Of a cluster's nodes, until a job has seen them:
    driver: str | None = None
    capability: str | None = None
    via: str | None = None  # the address of Spark's edge host
    pods: PodSettings = PodSettings()

    @property
    def place(self) -> tuple[str, str]:
        """Equal for two targets that have the same job folders."""
        return " ".join(filter(None, (self.address, self.via, self.pods.volume or None))), self.root

    @property
    def is_pool(self) -> bool:
        return "," in self.address and ":" not in self.address.partition(",")[0]


class UserConfig:
    def __init__(self) -> None:
        self._path = homes.config_file()
        content = textfiles.read_toml(self._path) if self._path.exists() else {}
        _check_keys(content, ("default", "targets"), self._path)
        self.default: str = content.get("default", LOCAL)
        self._targets: dict[str, Json] = content.get("targets", {})
        with _blaming(self._path, "default"):
            if not isinstance(self.default, str):
                raise UsageError("it must be a target's name, in quotes")
        with _blaming(self._path, "targets"):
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
        with _blaming(self._path, "root"):
            if not isinstance(root, str) or not root or "$" in root:
                raise UsageError("it must be a path, in which only ~ is expanded")
        with _blaming(self._path, "allowed-gpu-ids"):
            if allowed is not None and allowed != []:
                allowed = BY_NAME["gpu-ids"].read(allowed, _NOWHERE)
        nodes: Json = {}
        for key, parse in (("driver", parse_driver), ("capability", parse_capability)):
            with _blaming(self._path, key):
                nodes[key] = parse(str(settings[key])) if key in settings else None
        for_pods = {}
        for key in settings.keys() & {*pods.KEYS, "image"}:
            with _blaming(self._path, key):
                for_pods[key.replace("-", "_")] = pods.read(key, settings[key], self._path.parent)
        address = pods.with_namespace(address)
        target = Target(name, address, root, None if allowed is None else tuple(allowed))
        target = target._replace(pods=PodSettings(**for_pods), **nodes)
        with _blaming(self._path, "via"):
            via = via or (
                BY_NAME["via"].read(settings["via"], _NOWHERE) if "via" in settings else None
            )
        if via and address.startswith("spark:"):  # the job's folder is that host's
            edge, entries = self._follow(via)
            roots = [entry["root"] for entry in (*entries, settings) if "root" in entry]
            target = target._replace(via=edge, root=str(roots[-1]) if roots else root)
        return target

    def members(self, target: Target, within: Sequence[str] = ()) -> list[Target]:
        """The hosts of a pool, each once; or just `target`."""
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
        return list({host.address: host for host in hosts}.values())

    def layers(self, name: str, project: Path) -> list[Json]:
        """The options that a target's entries give, the weakest first."""
        return [
            _read_options({k: v for k, v in entry.items() if k in BY_NAME}, self._path, project)
            for entry in self._follow(name)[1]
        ]

    def _follow(self, name: str) -> tuple[str, list[Json]]:
        """A name's address, and the entries on the way there: a host's own applies by any name."""
        seen: list[str] = []
        while name in self._targets and name not in seen:
            seen.append(name)
            with _blaming(self._path, "on"):
                on = self._targets[name].get("on", name)
                name = BY_NAME["on"].read(on, _NOWHERE)
        if (host := name.rpartition("@")[2]) in self._targets and host not in seen:
            seen.append(host)
        name = LOCAL if name.lower() == LOCAL else name
        return name, [self._targets[entry] for entry in reversed(seen)]


def project_layer(project: Path, user: UserConfig) -> Json:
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
        with _blaming(path, key):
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
def _blaming(path: Path, key: str) -> Iterator[None]:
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
