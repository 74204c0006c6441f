"""`pyproject.toml`, and a script's PEP 723 block, which has the same keys."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from gpuferry.core.model.plan import LocalPackage
from gpuferry.core.system import files
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles

_METADATA_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_COMPILING_BACKENDS = re.compile("maturin|scikit_build|mesonpy")
_VERSIONS_FROM_GIT = re.compile(r"[-_](scm|vcs)\b|version(eer|ingit|ing)")


def required_python(folder: Path) -> str | None:
    wanted = project_table(content_of(folder)).get("requires-python")
    return python_specifier(wanted, folder / "pyproject.toml")


def takes_version_from_git(folder: Path) -> bool:
    requires = content_of(folder).get("build-system", {}).get("requires", ())
    return bool(_VERSIONS_FROM_GIT.search(" ".join(map(str, requires))))


def describe_package(project: Path, path: Path, *, is_asked_for: bool = False) -> LocalPackage:
    """With `is_asked_for`, as by `-e .`, it is also built if only its version needs that."""
    relative = path.relative_to(project).as_posix()
    if path.is_file():
        return LocalPackage(relative, build_key=files.hash_of(path).hexdigest())
    content = content_of(path)
    table = project_table(content)
    needs_build = (
        (path / "setup.py").exists()
        or {"dependencies", "optional-dependencies"} & set(table.get("dynamic", ()))
        or table.keys() & {"scripts", "entry-points"}
        or _COMPILING_BACKENDS.search(content.get("build-system", {}).get("build-backend", ""))
        or (is_asked_for and takes_version_from_git(path))
    )
    metadata = b"".join((path / n).read_bytes() for n in _METADATA_FILES if (path / n).is_file())
    return LocalPackage(
        path=relative,
        import_paths=[f"{relative}/{name}" for name in _source_folders(path, content)],
        name=table.get("name"),
        version=str(table.get("version", "0")),
        build_key=files.digest_of(metadata) if needs_build else None,
    )


def _source_folders(path: Path, content: Json) -> list[str]:
    setuptools = content.get("tool", {}).get("setuptools", {})
    packages = setuptools.get("packages")
    found = packages.get("find", {}).get("where", []) if isinstance(packages, dict) else []
    names = [setuptools.get("package-dir", {}).get(""), *found, "src", "."]
    # A `src` with an `__init__.py` is a package itself, and its modules must not hide others.
    return [
        name
        for name in dict.fromkeys(names)
        if name
        and (path / name).is_dir()
        and (name == "." or not (path / name / "__init__.py").exists())
    ]


def content_of(folder: Path) -> Json:
    path = folder / "pyproject.toml"
    return textfiles.read_toml(path) if path.is_file() else {}


def project_table(content: Json) -> Json:
    table: Json = content.get("project", {})
    return {**_poetry_as_project_table(content.get("tool", {}).get("poetry", {})), **table}


def python_specifier(wanted: Any, file: Path) -> str | None:
    if not wanted:
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return str(SpecifierSet(str(wanted))) or None
    except InvalidSpecifier:
        where = textfiles.where(file, "python")
        raise UsageError(f"{where}: {wanted!r} is not a version specifier", '">=3.10"') from None


def _poetry_as_project_table(table: Json) -> Json:
    result: Json = {key: table[key] for key in ("name", "version", "scripts") if key in table}
    if dependencies := dict(table.get("dependencies", {})):
        if python := dependencies.pop("python", None):
            result["requires-python"] = _poetry_specifier(python)
        result["dependencies"] = [
            _poetry_requirement(name, choice)
            for name, choices in dependencies.items()
            for choice in (choices if isinstance(choices, list) else [choices])
            if not (isinstance(choice, dict) and choice.get("optional"))
        ]
    return result


def poetry_pins(lock: Json) -> list[str]:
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


def _poetry_requirement(name: str, choice: Any) -> str:
    if not isinstance(choice, dict):
        return name + _poetry_specifier(str(choice))
    if "path" in choice:
        return f"./{choice['path']}"
    extras = f"[{','.join(choice['extras'])}]" if choice.get("extras") else ""
    if "git" in choice or "url" in choice:
        return f"{name}{extras} @ {source_url(choice)}"
    markers = [f"({choice['markers']})"] if "markers" in choice else []
    markers += [f"sys_platform == '{choice['platform']}'"] if "platform" in choice else []
    for operator, version in re.findall(
        r"([<>=!~]+)([^,]+)", _poetry_specifier(choice.get("python", "*"))
    ):
        markers.append(f"python_full_version {operator} '{version}'")
    condition = f"; {' and '.join(markers)}" if markers else ""
    return f"{name}{extras}{_poetry_specifier(choice.get('version', '*'))}{condition}"


def _poetry_specifier(text: str) -> str:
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
