"""Finds the packages that a worker needs in order to match this process's environment."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.tree import Tree
from gpuferry.plan.needs import discovery, imports, names
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.spec import Spec

_EVERYWHERE = sys.stdlib_module_names | {"gpuferry", "cloudpickle", ""}
_BUILDS_OF_TENSORFLOW = ("tensorflow-cpu", "tensorflow-macos", "tensorflow-intel")
_DECLARES_PACKAGES = re.compile(
    r"requirements|constraints|(environment.*\.ya?ml|\.toml|\.lock|setup\.(py|cfg))$"
)


class WorkerPackages(NamedTuple):
    requirements: frozenset[str] = frozenset()
    declared: Needs = Needs()  # by the project's own files

    def suffice_for(self, needed: "WorkerPackages") -> bool:
        return needed.requirements <= self.requirements and needed.declared == self.declared


class PackageFinder:
    """Finds the packages that calls need. The set only grows, so workers are seldom replaced."""

    def __init__(self, spec: Spec, warn: Callable[[str], None]) -> None:
        self._spec = spec
        self._project = spec.project
        self._warn = warn
        self._on_cpu = bool(spec.options.gpus and not spec.options.gpus[1])
        self._seen: set[str] = set()
        self._requirements: set[str] = set()
        self._scripts: set[Path] = set()  # whose imports have been read
        self._code: Tree = {}
        self._declared: Needs | None = None

    def needs_of(self, modules: Iterable[str], code: Tree) -> WorkerPackages:
        """Return the packages for a call that uses `modules`, given the project's files `code`."""
        edited = [] if code is self._code else _edited(self._code, code)
        if self._declared is None or any(map(_DECLARES_PACKAGES.search, edited)):
            self._declared = discovery.for_spec(self._spec)._replace(warnings=())
        paths = [self._project / path for path in edited if path in code and self._scripts]
        self._read([path for path in paths if path in self._scripts])
        self._code = code
        for module in modules:
            self._add(module)
        return WorkerPackages(frozenset(self._requirements), self._declared)

    def search_path(self) -> list[Path]:
        """Return the entries of `sys.path` that are in the project."""
        return [folder for folder in map(_real, sys.path) if self._is_own(folder)]

    def _add(self, module: str) -> None:
        top = module.partition(".")[0]
        if module in self._seen or top in _EVERYWHERE:
            return
        self._seen.add(module)
        origin = _origin_of(module) or _origin_of(top)
        if origin and self._is_own(origin):
            self._read([origin] if origin.suffix == ".py" else [])
        elif packages := _providers().get(top) or (origin and _providers(top).get(top)):
            self._requirements.update(filter(None, map(self._requirement, packages)))
        elif origin:
            self._warn(f"{origin} is neither installed nor in {self._project}, so it stays here")
        elif package := names.package_for_import(module):  # it need not be installed here
            self._requirements.add(package)

    def _read(self, scripts: list[Path]) -> None:
        if scripts:
            paths, foreign = imports.reached_from(self._project, scripts, self.search_path())
            self._scripts.update(scripts, paths)
            for module in foreign:
                self._add(module)

    def _is_own(self, path: Path) -> bool:
        is_installed = path.is_relative_to(_real(sys.prefix)) and sys.prefix != str(self._project)
        is_installed |= "site-packages" in path.parts
        return path.is_relative_to(self._project) and not is_installed

    def _requirement(self, package: str) -> str | None:
        installed = metadata.distribution(package)
        source = json.loads(installed.read_text("direct_url.json") or "{}")
        if commit := source.get("vcs_info"):
            return f"{package} @ {commit['vcs']}+{source['url']}@{commit['commit_id']}"
        if source.get("dir_info", {}).get("editable"):
            self._warn(f"{package} is installed from outside {self._project}, so it stays here")
            return None
        return pin(package, installed.version, on_cpu=self._on_cpu)


def pin(package: str, version: str, *, on_cpu: bool) -> str:
    """Return a requirement for the same release, in whichever build suits the host."""
    package = package.lower().replace("_", "-")
    if package in _BUILDS_OF_TENSORFLOW and not (on_cpu and package == "tensorflow-cpu"):
        package = "tensorflow"
    return f"{package}=={version.partition('+')[0]}"


def installed_versions() -> list[str]:
    """Return a pin for each package here, to prefer for indirect dependencies."""
    found = {each.metadata["Name"]: each.version for each in [*metadata.distributions()][::-1]}
    return sorted(pin(name, version, on_cpu=True) for name, version in found.items() if name)


@cache
def _providers(_missed: str = "") -> dict[str, list[str]]:
    """Map top-level names to packages. It is slow, so it is read again only for a missed name."""
    providers = {top: list(found) for top, found in metadata.packages_distributions().items()}
    if sys.version_info < (3, 11):  # before 3.11, that finds only packages with a top_level.txt
        for each in metadata.distributions():
            for top in {path.parts[0].removesuffix(".py") for path in each.files or ()}:
                providers.setdefault(top, [each.metadata["Name"]])
    return providers


def _origin_of(module: str) -> Path | None:
    """Return the module's file, without importing anything."""
    if module in sys.modules:
        path = getattr(sys.modules[module], "__file__", None)
    else:
        spec = None if "." in module else util.find_spec(module)
        path = spec and spec.origin
    return _real(path) if path else None


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))


def _edited(before: Tree, after: Tree) -> list[str]:
    return sorted({path for path, _ in before.items() ^ after.items()})
