"""Reads `Pipfile` and `Pipfile.lock`, by putting them into the terms of a uv project."""

import json
import re
from pathlib import Path
from typing import Any

from gpuferry.core.model.package_indexes import Index
from gpuferry.core.model.package_names import canonical, name_of
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles
from gpuferry.plan.needs import requirements
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.needs.requirements import Collector, parse_requirement

_TEXTS = ("version", "markers", "index", "path", "file", "git", "hg", "svn", "bzr", "ref")
_MARKERS = (
    *("os_name", "sys_platform", "platform_machine", "platform_system", "python_version"),
    *("python_full_version", "platform_python_implementation", "implementation_name"),
)


def read(project: Path, folder: Path) -> Needs:
    """Return what `pipenv install` installs, which leaves out the packages for development."""
    path, lock_path = folder / "Pipfile", folder / "Pipfile.lock"
    lock = _read_lock(lock_path) if lock_path.is_file() else {}
    locked = _entries(_table(lock, "default", lock_path), lock_path)
    if path.is_file():
        content = textfiles.parse_toml(textfiles.read_pasted(path), path)
        wanted = _entries(_table(content, "packages", path), path)
    else:
        meta = _table(lock, "_meta", lock_path)
        path, content, wanted = lock_path, {**meta, "source": meta.get("sources", [])}, locked
    collector = Collector(project)
    if outdated := _ruled_out(locked, wanted, path):
        locked = {}  # pipenv would also discard an outdated lock
        collector.warnings.append(
            f"{textfiles.shown(lock_path)} is passed over, since the Pipfile rules out its "
            f"{outdated}; `pipenv lock` updates it"
        )
    _add_sources(collector, content, {**locked, **wanted}, path)
    for name, entry in wanted.items():
        commit = {"ref": locked[name]["ref"]} if "ref" in locked.get(name, ()) else {}
        collector.add_line(_line(name, {**entry, **commit}), textfiles.where(path, name), folder)
    for name, entry in locked.items():
        if "version" in entry and path != lock_path:
            line = _line(name, {**entry, "extras": []})
            collector.add_line(line, textfiles.shown(lock_path), folder, as_constraint=True)
    # uv uses a package's own index only for a direct requirement, so add those from the lock.
    named = set(map(name_of, collector.requirements))
    collector.requirements += [
        n for n in collector.uv_settings.get("sources", ()) if n not in named
    ]
    if _table(content, "pipenv", path).get("allow_prereleases"):
        collector.uv_settings["prerelease"] = "allow"
    requires = _table(content, "requires", path)
    python = requires.get("python_version") or requires.get("python_full_version")
    minor = re.match(r"[23]\.[0-9]+", str(python))
    return collector.needs(path, minor[0] if minor else None)


def _read_lock(path: Path) -> Json:
    try:
        lock = json.loads(textfiles.read_text(path))
    except json.JSONDecodeError as error:
        where = f"{textfiles.shown(path)}, line {error.lineno}"
        raise UsageError(f"{where}: not valid JSON: {error.msg}", "pipenv lock") from None
    if not isinstance(lock, dict) or "default" not in lock:
        raise UsageError(f"{textfiles.shown(path)} has no `default` packages", "pipenv lock")
    return lock


def _table(content: Json, key: str, file: Path) -> Json:
    if not isinstance(table := content.get(key, {}), dict):
        raise UsageError(f"{textfiles.where(file, key)}: `{key}` must be a table", f"[{key}]")
    return table


def _entries(table: Json, file: Path) -> dict[str, Json]:
    """Return a table of packages by canonical name, with each entry as a table."""
    entries = {}
    for name, value in sorted(table.items()):
        entry = value if isinstance(value, dict) else {"version": value}
        entry = {key: part for key, part in entry.items() if part is not None}
        has_texts = all(isinstance(entry.get(key, ""), str) for key in _TEXTS)
        if not (has_texts and isinstance(entry.get("extras", []), list)):
            raise UsageError(
                f"{textfiles.where(file, name)}: a value for {name} is of the wrong type",
                f'{name} = "==1.0", or {name} = {{version = "*", extras = ["NAME"]}}',
            )
        entries[canonical(name)] = entry
    return entries


def _ruled_out(locked: dict[str, Json], wanted: dict[str, Json], file: Path) -> str | None:
    """Return a locked version that the Pipfile no longer allows."""
    for name in sorted(locked.keys() & wanted.keys()):
        if "version" in locked[name] and "version" in wanted[name]:
            version = str(locked[name]["version"]).lstrip("=")
            asked = parse_requirement(name + _specifier(wanted[name]), textfiles.where(file, name))
            if not asked.specifier.contains(version, prereleases=True):
                return f"{name} {version}"
    return None


def _add_sources(collector: Collector, content: Json, entries: dict[str, Json], file: Path) -> None:
    """Add the indexes. As in pipenv, any but the first serves only the packages that name it."""
    sources = content.get("source", [])
    if not isinstance(sources, list) or not all(map(_is_source, sources)):
        raise UsageError(f"{textfiles.where(file, 'source')}: each [[source]] needs a `url`")
    indexes: list[Json] = []
    for source in sources:
        address = re.sub(r"\$(\w+)", r"${\1}", source["url"])
        if Index(address).is_pypi and source is sources[0]:
            continue  # leave PyPI out, so that the host's mirror is used
        if source.get("verify_ssl") is False:
            collector.add_to_setting(
                "allow-insecure-host", re.sub(r"^\w+://([^/]*@)?|/.*", "", address)
            )
        if source is sources[0]:
            collector.index_options.append(f"--index-url {address}")
        else:
            name = canonical(str(source.get("name", "unnamed")))
            indexes.append({"name": name, "url": address, "explicit": True})
    requirements.add_uv_settings(collector, {"tool": {"uv": {"index": indexes}}}, file.parent)
    explicit = {i["name"] for i in collector.uv_settings.get("index", ())}
    for name, entry in entries.items():
        if (index := canonical(entry.get("index", ""))) in explicit:
            collector.uv_settings.setdefault("sources", {})[name] = [{"index": index}]


def _is_source(source: Any) -> bool:
    return isinstance(source, dict) and isinstance(source.get("url"), str)


def _line(name: str, entry: Json) -> str:
    """Return an entry as a line of a requirements file."""
    extras = f"[{','.join(map(str, entry['extras']))}]" if entry.get("extras") else ""
    markers = [f"({entry['markers']})"] if entry.get("markers") else []
    markers += [f"{key} {entry[key]}" for key in _MARKERS if key in entry]
    marker = f" ; {' and '.join(markers)}" if markers else ""
    if system := next((key for key in ("git", "hg", "svn", "bzr") if key in entry), None):
        address = f"{system}+{entry[system].removeprefix(f'{system}+')}"
        address += f"@{entry['ref']}" if "ref" in entry else ""
        address += f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        return f"{address}{'&' if '#' in address else '#'}egg={name}{extras}{marker}"
    if place := entry.get("path") or entry.get("file"):
        # pipenv once made up a name for a file, so take the name from the file itself.
        return f"{place}{marker}" if "://" in place else f"-e {place}{extras}{marker}"
    return f"{name}{extras}{_specifier(entry)}{marker}"


def _specifier(entry: Json) -> str:
    version = str(entry.get("version", "*")).strip()
    return "" if version == "*" else f"=={version}" if version[:1].isdigit() else version
