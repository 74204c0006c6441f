"""Reads what `pyproject.toml` says of a package, in the standard table or in Poetry's."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuferry.core.model.plan import LocalPackage
from gpuferry.core.system import files
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles

if TYPE_CHECKING:
    from gpuferry.plan.needs.setuptools_files import Setup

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
    """Describe a package in the project, and decide whether the host must build it.

    With `is_asked_for`, as by `-e .`, it is also built if it takes its version from git.
    """
    relative = path.relative_to(project).as_posix()
    if path.is_file():
        return LocalPackage(relative, build_key=files.hash_of(path).hexdigest())
    content = content_of(path)
    table, setup = project_table(content), setup_in(path)
    needs_build = (
        (path / "setup.py").exists()
        or (content and setup and (setup.commands or setup.extras))
        or {"dependencies", "optional-dependencies"} & set(table.get("dynamic", ()))
        or table.keys() & {"scripts", "entry-points"}
        or _COMPILING_BACKENDS.search(content.get("build-system", {}).get("build-backend", ""))
        or (is_asked_for and takes_version_from_git(path))
    )
    return LocalPackage(
        path=relative,
        import_paths=[f"{relative}/{name}" for name in _source_folders(path, content, setup)],
        name=table.get("name"),
        version=str(table.get("version", "0")),
        build_key=_build_key(path) if needs_build else None,
    )


def _build_key(folder: Path) -> str:
    """Hash the files from which a build is likely to take the package's requirements."""
    named = [folder / name for name in _METADATA_FILES]
    others = {*folder.glob("*requirements*.txt"), *folder.glob("requirements/*.txt")} - {*named}
    read = (file.read_bytes() for file in (*named, *sorted(others)) if file.is_file())
    return files.digest_of(b"".join(read))


def setup_in(folder: Path) -> "Setup | None":
    """Return what setuptools' own files and tables say of the package in `folder`."""
    dynamic = content_of(folder).get("tool", {}).get("setuptools", {}).get("dynamic", {})
    listed = dynamic.get("dependencies", {}).get("file")
    if not (listed or (folder / "setup.py").is_file() or (folder / "setup.cfg").is_file()):
        return None
    from gpuferry.plan.needs.setuptools_files import Setup, read

    setup = read(folder)
    if not listed:
        return setup
    lines = [f'-r "{name}"' for name in ([listed] if isinstance(listed, str) else listed)]
    file = folder / "pyproject.toml"
    return (setup or Setup(file))._replace(file=file, requirements=lines)


def commands_of(folder: Path) -> dict[str, str]:
    """Return the commands that the package installs, with the module that each runs."""
    table, setup = project_table(content_of(folder)), setup_in(folder)
    own = {name: str(entry).partition(":")[0] for name, entry in table.get("scripts", {}).items()}
    return {**(setup.commands if setup else {}), **own}


def _source_folders(path: Path, content: Json, setup: "Setup | None") -> list[str]:
    setuptools = content.get("tool", {}).get("setuptools", {})
    packages = setuptools.get("packages")
    found = packages.get("find", {}).get("where", []) if isinstance(packages, dict) else []
    names = [setuptools.get("package-dir", {}).get(""), *found]
    names += [setup.source_folder if setup else None, "src", "."]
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
    return textfiles.parse_toml(textfiles.read_pasted(path), path) if path.is_file() else {}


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
    """Translate Poetry's own table into the standard `[project]` table."""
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
    """Return the pins of `poetry.lock` that are from the usual index and for every platform."""
    packages = lock.get("package", [])
    counts = Counter(package["name"] for package in packages)
    plain = [p for p in packages if counts[p["name"]] == 1 and "source" not in p]
    return [f"{package['name']}=={package['version']}" for package in plain]


def source_url(source: Json) -> str:
    """Return the URL of a `git` or `url` source, which Poetry and uv spell alike."""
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
    markers = [f"({choice['markers']})"] if "markers" in choice else []
    markers += [f"sys_platform == '{choice['platform']}'"] if "platform" in choice else []
    for operator, version in re.findall(
        r"([<>=!~]+)([^,]+)", _poetry_specifier(choice.get("python", "*"))
    ):
        markers.append(f"python_full_version {operator} '{version}'")
    condition = f" ; {' and '.join(markers)}" if markers else ""
    if "git" in choice or "url" in choice:
        return f"{name}{extras} @ {source_url(choice)}{condition}"
    return f"{name}{extras}{_poetry_specifier(choice.get('version', '*'))}{condition}"


def _poetry_specifier(text: str) -> str:
    """Translate a Poetry constraint into a standard specifier, which cannot say "or".

    Of alternatives such as `^1.24 || ^2.0`, the newest is kept, with the older ones that adjoin it.
    """
    alternatives = map(_poetry_clauses, re.split(r"\|+", text))
    kept, *others = sorted(alternatives, key=_floor, reverse=True)
    for older in others:
        if _floor(kept) and _bound(older, "<") >= _floor(kept):
            kept = _joined(older, kept)
    return ",".join(kept)


def _joined(older: list[str], newer: list[str]) -> list[str]:
    """Return one range from the floor of `older` to the ceiling of `newer`, which adjoins it."""
    lower = [clause for clause in older if not clause.startswith("<")]
    upper = [clause for clause in newer if not clause.startswith(">=")]
    # In `<1.5 || >1.5`, the newer range's floor is a version that neither admits.
    return lower + [clause.replace(">", "!=") for clause in upper]


def _floor(clauses: list[str]) -> tuple[int, ...]:
    return _bound(clauses, ">=~")


def _bound(clauses: list[str], operators: str) -> tuple[int, ...]:
    """Return the version in the first clause whose operator starts with one of these, or ()."""
    clause = next((each for each in clauses if each[0] in operators), "")
    numbers = [int(number) for number in re.findall(r"[0-9]+", clause)]
    return tuple([*numbers, 0, 0][:3]) if numbers else ()


def _poetry_clauses(text: str) -> list[str]:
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
    return clauses
