"""Turns the options in a requirements file into what uv understands."""

import os
import re
from pathlib import Path

from gpuferry.core.model.uv_query import WHEEL_FOLDERS
from gpuferry.core.system import files
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan.needs import pip_format


class Settings:
    """Gathers where packages are to come from, and how they are to be chosen and built."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.index_options: list[str] = []  # the lines that uv reads as pip does
        self.uv_settings: Json = {}
        self.warnings: list[str] = []

    def add_build_setting(self, name: str, setting: str, where: str) -> None:
        if not name:
            raise UsageError(
                f"{where}: a setting for a build needs the package's name", "NAME @ ADDRESS"
            )
        key, _, value = setting.partition("=")
        settings = self.uv_settings.setdefault("config-settings-package", {}).setdefault(name, {})
        earlier = settings.get(key, [])
        values = [*([earlier] if isinstance(earlier, str) else earlier), value]
        settings[key] = values if earlier else value

    def add_option(self, option: str, value: str, where: str, base: Path) -> None:
        if option == "--find-links":
            if not self.add_links(value, base):
                self._add_outside_links(value, where)
        elif option in ("--index-url", "--extra-index-url", "--no-index"):
            self.index_options.append(f"{option} {value}".strip())
        elif option in ("--no-binary", "--only-binary"):  # uv takes one name at a time
            self.index_options += [f"{option} {name}" for name in value.split(",") if name]
        elif option == "--trusted-host":
            self.add_to_setting("allow-insecure-host", value)
        elif option in ("--pre", "--all-releases", "--only-final"):
            self._add_prereleases(value or ":all:", "disallow" if "final" in option else "allow")
        elif option == "--prefer-binary" or option in pip_format.PER_REQUIREMENT:
            self.warnings.append(f"{where}: {option} is passed over")
        # Other options ask for what uv does anyway, such as checking the hashes that are given.

    def _add_prereleases(self, names: str, rule: str) -> None:
        for name in filter(None, names.split(",")):
            if name == ":all:":
                self.uv_settings["prerelease"] = rule
            elif name != ":none:":
                self.uv_settings.setdefault("prerelease-package", {})[name] = rule

    def _add_outside_links(self, place: str, where: str) -> None:
        if pip_format.is_address(place) or re.match(r"[/$]|file:/", place):  # a site's wheels
            self.index_options.append(f"--find-links {place}")
        else:  # pip also ignores a --find-links path that is missing
            self.warnings.append(f"{where}: {place} is not in the project, so it is passed over")

    def add_to_setting(self, key: str, value: str) -> None:
        if value not in (values := self.uv_settings.get(key, [])):
            self.uv_settings[key] = [*values, value]

    def add_links(self, place: str, base: Path) -> bool:
        """Add a `--find-links` folder or page. Return False if it is not in the project."""
        named = (top / pip_format.as_path(place) for top in (base, self.project))
        existing = (Path(os.path.abspath(path)) for path in named if os.path.exists(path))
        path = next((path for path in existing if path.is_relative_to(self.project)), None)
        if path and (versions := _versions_in(path)):
            entry = {"at": str(path), "digest": files.digest_of(repr(versions).encode())}
            relative = path.relative_to(self.project).as_posix()
            self.uv_settings.setdefault(WHEEL_FOLDERS, {})[relative] = entry
        return path is not None


def _versions_in(place: Path) -> list[tuple[str, int, int]]:
    """Describe the files in a folder, so that a wheel which is built again replaces the old one."""
    names = sorted(name for name in files.names_in(place) if name.endswith(pip_format.ARCHIVES))
    found = filter(Path.is_file, [place, *(place / name for name in names)])
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in found]
