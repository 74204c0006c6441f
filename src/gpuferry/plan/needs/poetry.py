"""Poetry's own table, put in the terms of the standard `[project]` table."""

import re
from collections import Counter
from typing import Any

from gpuferry.core.system.records import Json


def as_project_table(table: Json) -> Json:
    result: Json = {key: table[key] for key in ("name", "version", "scripts") if key in table}
    if dependencies := dict(table.get("dependencies", {})):
        if python := dependencies.pop("python", None):
            result["requires-python"] = _specifier(python)
        result["dependencies"] = [
            _requirement(name, choice)
            for name, choices in dependencies.items()
            for choice in (choices if isinstance(choices, list) else [choices])
            if not (isinstance(choice, dict) and choice.get("optional"))
        ]
    return result


def locked_versions(lock: Json) -> list[str]:
    """Those from the usual index, and that are the same on every platform."""
    packages = lock.get("package", [])
    counts = Counter(package["name"] for package in packages)
    plain = [p for p in packages if counts[p["name"]] == 1 and "source" not in p]
    return [f"{package['name']}=={package['version']}" for package in plain]


def source_url(source: Json) -> str:
    """A `git` or `url` source, which Poetry and uv spell alike."""
    if "url" in source:
        return str(source["url"])
    revision = source.get("rev") or source.get("tag") or source.get("branch")
    at = f"@{revision}" if revision else ""
    folder = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    return f"git+{source['git']}{at}{folder}"


def _requirement(name: str, choice: Any) -> str:
    if not isinstance(choice, dict):
        return name + _specifier(str(choice))
    if "path" in choice:
        return f"./{choice['path']}"
    extras = f"[{','.join(choice['extras'])}]" if choice.get("extras") else ""
    if "git" in choice or "url" in choice:
        return f"{name}{extras} @ {source_url(choice)}"
    markers = [f"({choice['markers']})"] if "markers" in choice else []
    markers += [f"sys_platform == '{choice['platform']}'"] if "platform" in choice else []
    for operator, version in re.findall(
        r"([<>=!~]+)([^,]+)", _specifier(choice.get("python", "*"))
    ):
        markers.append(f"python_full_version {operator} '{version}'")
    condition = f"; {' and '.join(markers)}" if markers else ""
    return f"{name}{extras}{_specifier(choice.get('version', '*'))}{condition}"


def _specifier(text: str) -> str:
    clauses = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*([0-9][\w.*+!]*)", text):
        if operator in ("^", "~"):
            parts = [int(part) for part in re.findall(r"(?:^|\.)([0-9]+)", version)]
            first_nonzero = next((i for i, part in enumerate(parts) if part), len(parts) - 1)
            place = first_nonzero if operator == "^" else min(1, len(parts) - 1)
            ceiling = ".".join(map(str, [*parts[:place], parts[place] + 1]))
            clauses += [f">={version}", f"<{ceiling}"]
        else:
            clauses.append(f"{'==' if operator in ('', '=') else operator}{version}")
    return ",".join(clauses)
