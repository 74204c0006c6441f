"""`pyproject.toml`, and a script's PEP 723 block, which has the same keys."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from gpuferry.core.model.plan import LocalPackage
from gpuferry.core.system import files
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles
from gpuferry.plan.needs import poetry
from gpuferry.plan.needs.lines import Collector, name_of, parse_requirement
from gpuferry.plan.needs.model import Needs

_METADATA_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_COMPILING_BACKENDS = re.compile("maturin|scikit_build|mesonpy")
_VERSIONS_FROM_GIT = re.compile(r"[-_](scm|vcs)\b|version(eer|ingit|ing)")


def read(project: Path, folder: Path) -> Needs | None:
    """None if the file says nothing about dependencies, and only configures tools."""
    content = _content(folder)
    table = _project_table(content)
    if "dependencies" not in table and "dependencies" not in table.get("dynamic", ()):
        return None
    collector = Collector(project)
    add_package(collector, folder, ())
    if (folder / "poetry.lock").is_file():
        collector.constraints += poetry.locked_versions(textfiles.read_toml(folder / "poetry.lock"))
    return collector.needs(folder / "pyproject.toml", required_python(folder))


def read_script_block(project: Path, script: Path, text: str) -> Needs | None:
    lines = [line.rstrip() for line in text.split("\n")]
    if "# /// script" not in lines:
        return None
    first = lines.index("# /// script") + 1
    for last in range(first, len(lines) + 1):
        if last == len(lines) or not lines[last].startswith("#"):
            raise UsageError(f"{textfiles.shown(script)}, line {first}: no `# ///` ends this block")
        if lines[last] == "# ///":
            break
    # Padded, so that the parser's line numbers are the script's.
    content = textfiles.parse_toml(
        "\n" * first + "\n".join(x[1:] for x in lines[first:last]), script
    )
    collector = Collector(project)
    _add_dependencies(collector, content.get("dependencies", []), content, script)
    return collector.needs(script, _specifier(content.get("requires-python"), script))


def required_python(folder: Path) -> str | None:
    wanted = _project_table(_content(folder)).get("requires-python")
    return _specifier(wanted, folder / "pyproject.toml")


def takes_version_from_git(folder: Path) -> bool:
    requires = _content(folder).get("build-system", {}).get("requires", ())
    return bool(_VERSIONS_FROM_GIT.search(" ".join(map(str, requires))))


def add_package(
    collector: Collector, path: Path, extras: Sequence[str], *, is_asked_for: bool = False
) -> None:
    """Add a package of the project, and what it depends on."""
    package = describe_package(collector.project, path, is_asked_for=is_asked_for)
    known = collector.local_packages.get(package.path, package)
    collector.local_packages[package.path] = package._replace(
        extras=sorted({*known.extras, *extras})
    )
    content, file = _content(path), path / "pyproject.toml"
    table = _project_table(content)
    if collector.is_new(path, None):
        _add_dependencies(collector, table.get("dependencies", []), content, file)
    groups = {canonicalize_name(k): v for k, v in table.get("optional-dependencies", {}).items()}
    for extra in map(canonicalize_name, extras):
        if extra not in groups and not package.build_key:
            raise UsageError(f"{textfiles.shown(file)} has no optional dependencies `{extra}`")
        if collector.is_new(path, extra):
            _add_dependencies(collector, groups.get(extra, []), content, file)


def describe_package(project: Path, path: Path, *, is_asked_for: bool = False) -> LocalPackage:
    """With `is_asked_for`, as by `-e .`, it is also built if only its version needs that."""
    relative = path.relative_to(project).as_posix()
    if path.is_file():
        return LocalPackage(relative, build_key=files.hash_of(path).hexdigest())
    content = _content(path)
    table = _project_table(content)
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


def _content(folder: Path) -> Json:
    path = folder / "pyproject.toml"
    return textfiles.read_toml(path) if path.is_file() else {}


def _project_table(content: Json) -> Json:
    table: Json = content.get("project", {})
    return {**poetry.as_project_table(content.get("tool", {}).get("poetry", {})), **table}


def _add_dependencies(collector: Collector, lines: Any, content: Json, file: Path) -> None:
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UsageError(f"{textfiles.where(file, 'dependencies')}: this must be a list of strings")
    uv = content.get("tool", {}).get("uv", {})
    sources = {canonicalize_name(name): value for name, value in uv.get("sources", {}).items()}
    own_name = canonicalize_name(_project_table(content).get("name", ""))
    collector.constraints += uv.get("constraint-dependencies", [])
    for index in uv.get("index", []):
        option = "--index-url" if index.get("default") else "--extra-index-url"
        collector.index_options.append(f"{option} {index['url']}")
    for line in lines:
        where, source = (
            textfiles.where(file, line),
            sources.get(canonicalize_name(name_of(line) or "")),
        )
        source = source if isinstance(source, dict) else {}
        if name_of(line) == own_name or "path" in source:
            extras = sorted(parse_requirement(line, where).extras)
            collector.add_local(file.parent / source.get("path", "."), extras, where)
        elif "workspace" in source:
            raise UsageError(
                f"{where}: {line} is a workspace member", "uv lock, to record where it is"
            )
        elif "git" in source or "url" in source:
            collector.add_line(f"{name_of(line)} @ {poetry.source_url(source)}", where, file.parent)
        else:
            collector.add_line(line.strip(), where, file.parent)


def _specifier(wanted: Any, file: Path) -> str | None:
    try:
        return str(SpecifierSet(str(wanted))) or None if wanted else None
    except InvalidSpecifier:
        where = textfiles.where(file, "python")
        raise UsageError(f"{where}: {wanted!r} is not a version specifier", '">=3.10"') from None
