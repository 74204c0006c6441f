"""Collects requirements from `requirements.txt`, a package's own files and a PEP 723 block.

These files can include each other. Lines are read as pip reads them, and adapted to a Linux host.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from gpuferry.core.model.package_names import canonical, name_of
from gpuferry.core.model.plan import LocalPackage
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles
from gpuferry.plan.memos import remembered
from gpuferry.plan.needs import pip_format, uv_project
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.needs.pip_options import Settings
from gpuferry.plan.needs.pyproject import (
    content_of,
    describe_package,
    poetry_pins,
    project_table,
    python_specifier,
    required_python,
    setup_in,
    source_url,
)

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_RENAMED = {
    "tensorflow-macos": "tensorflow",
    "tensorflow-intel": "tensorflow",
    "sklearn": "scikit-learn",
}
_NOT_FOR_LINUX = re.compile(
    r"tensorflow-(metal|deps|directml.*)|jax-metal|appnope|pyobjc(-.*)?|macos-?.*|"
    r"pywin32|pypiwin32|pywinpty|win32-setctime|windows-curses|wincertstore|pkg-resources"
)
_INCLUDES = ("--requirement", "--constraint")
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def parse_requirement(text: str, where: str) -> "Requirement":
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return Requirement(text)
    except InvalidRequirement:
        hint = "NAME==VERSION, as in numpy==2.1.0"
        if match := re.fullmatch(r"([\w.-]+)(?:\s*=\s*|\s+)([0-9][\w.*]*)(=.*)?", text):
            hint = f"{match[1]}=={match[2]}"
        elif "${" in text:
            hint = "the value itself, since ferry fills in a variable only inside an address"
        raise UsageError(f"{where}: {text!r} is not a requirement", hint) from None


class Collector(Settings):
    """Gathers requirements from files that may include each other."""

    def __init__(self, project: Path) -> None:
        super().__init__(project)
        self.requirements: list[str] = []
        self.constraints: list[str] = []
        self.local_packages: dict[str, LocalPackage] = {}
        self._seen: set[tuple[Path, object]] = set()
        self._downloaded: set[tuple[str, bool]] = set()

    def needs(self, source: Path, python: str | None = None) -> Needs:
        read = {source, *(path for path, _ in self._seen)}
        packages = (self.project / path for path in self.local_packages)
        read.update(folder / name for folder in packages for name in ("setup.py", "setup.cfg"))
        return Needs(
            source=source.relative_to(self.project).as_posix(),
            python=python,
            requirements=list(dict.fromkeys(self.requirements)),
            constraints=self.constraints,
            index_options=list(dict.fromkeys(self.index_options)),
            local_packages=list(self.local_packages.values()),
            warnings=self.warnings,
            uv_settings=self.uv_settings,
            files_read=sorted(Path(os.path.relpath(p, self.project)).as_posix() for p in read),
        )

    def visit(self, path: Path, how: object) -> bool:
        """Mark a file as read, and say whether it was unread. This ends a circle of includes."""
        new = (path, how) not in self._seen
        self._seen.add((path, how))
        return new

    def add_file(self, path: Path, *, as_constraints: bool = False) -> None:
        if self.visit(path, as_constraints):
            for number, line in pip_format.logical_lines(textfiles.read_text(path)):
                where = f"{textfiles.shown(path)}, line {number}"
                self.add_line(line, where, path.parent, as_constraint=as_constraints)

    def add_line(self, line: str, where: str, base: Path, *, as_constraint: bool = False) -> None:
        self._add(pip_format.parse(line, where), where, base, as_constraint)

    def add_local(self, path: Path, extras: Sequence[str], where: str) -> LocalPackage:
        path = Path(os.path.abspath(path))
        if not path.is_relative_to(self.project) or not path.exists():
            raise UsageError(
                f"{where}: {path} is not in the project, so the host cannot install it",
                "move it into the project, or require it by name or URL",
            )
        return add_package(self, path, extras, is_asked_for=True)

    def _add(self, line: pip_format.Line, where: str, base: Path, constrains: bool) -> None:
        if not line.requirement:
            for option, value in line.options:
                if option in _INCLUDES:
                    self._include(value, where, base, constrains or option == "--constraint")
                else:
                    self.add_option(option, value, where, base)
            return
        text = line.requirement
        if pip_format.is_address(text):
            text = pip_format.with_name_first(text, where)
            (self.constraints if constrains and name_of(text) else self.requirements).append(text)
            name: str | None = name_of(text)
        elif _is_path(text) or (line.is_editable and "@" not in text):
            name = self._add_path(text, where, base)
        else:
            hashes = [f"--hash={value}" for option, value in line.options if option == "--hash"]
            name = self._add_named(text, hashes, where, base, constrains)
        for option, value in line.options:
            if option not in pip_format.PER_REQUIREMENT:
                self.warnings.append(
                    f"{where}: {option} is passed over, as by pip, unless it has a line of its own"
                )
            elif option != "--hash" and name is not None:
                setting = value if option == "--config-settings" else f"{option}={value}"
                self.add_build_setting(name, setting, where)

    def _include(self, name: str, where: str, base: Path, constrains: bool) -> None:
        if pip_format.is_address(name):
            self._include_from(name, where, constrains)
            return
        included = Path(os.path.abspath(base / self._with_root(pip_format.as_path(name))))
        if not included.is_file():
            raise UsageError(f"{where}: there is no file {name}")
        if not included.resolve().is_relative_to(self.project):
            raise UsageError(f"{where}: {name} is outside the project", "copy it in")
        self.add_file(included, as_constraints=constrains)

    def _include_from(self, address: str, where: str, constrains: bool) -> None:
        """Read a remote file here, since a framework or an index in it decides the plan."""
        if (address, constrains) in self._downloaded:
            return
        self._downloaded.add((address, constrains))
        for number, text in pip_format.logical_lines(pip_format.download(address, where)):
            line = pip_format.parse(text, inner := f"{address}, line {number}")
            options = [
                (option, urljoin(address, v) if option in _INCLUDES else v)
                for option, v in line.options
            ]
            self._add(line._replace(options=options), inner, self.project, constrains)

    def _with_root(self, path: str) -> str:
        """Fill in the variable by which PDM and uv write the top of the project."""
        return re.sub(r"^/?\$\{PROJECT_ROOT\}", lambda _: str(self.project), path)

    def _add_path(self, text: str, where: str, base: Path) -> str | None:
        """Add a package of the project. Return its name, or None if it is for another system."""
        location, marker = pip_format.split_marker(text)
        if marker and not _may_hold_on_linux(marker, where):
            return None
        location, _, extras = location.rstrip("]").partition("[")
        path = self._with_root(pip_format.as_path(location))
        # pip reads paths from where it is run, which is usually the top of the project.
        is_package = path.endswith(pip_format.ARCHIVES) or any(
            (base / path / name).exists() for name in ("pyproject.toml", "setup.py")
        )
        folder = base if is_package and (base / path).exists() else self.project
        package = self.add_local(folder / path, re.findall(r"[\w.-]+", extras), where)
        setup = None if package.name else setup_in(folder / path)
        return canonical(package.name or (setup and setup.name) or "")

    def _add_named(
        self, text: str, hashes: Sequence[str], where: str, base: Path, as_constraint: bool
    ) -> str | None:
        """Add a requirement. Return the package's name, or None if it is for another system."""
        name = name_of(text)
        if _NOT_FOR_LINUX.fullmatch(name):
            return None
        if "@" in text or name in _RENAMED or not (normalised := _normalised(text)):
            requirement = parse_requirement(text, where)
            if requirement.url and pip_format.is_address(requirement.url):
                requirement.url = pip_format.for_uv(requirement.url, where)
            elif requirement.url and _is_conda_build(requirement.url, self.project):
                requirement.url = None
            elif requirement.url:
                path = (
                    f"{requirement.url}[{','.join(requirement.extras)}];{requirement.marker or ''}"
                )
                return None if self._add_path(path, where, base) is None else name
            if name in _RENAMED:
                requirement.name, requirement.marker, hashes = _RENAMED[name], None, []
            # sklearn is a placeholder, with version numbers of its own.
            normalised = requirement.name if name == "sklearn" else str(requirement)
        if hashes:
            self.constraints.append(" ".join([normalised, *hashes]))
        (self.constraints if as_constraint else self.requirements).append(normalised)
        return name


@remembered("packaging")
def _normalised(requirement: str) -> str:
    """Normalise a requirement, or return "" for a malformed one.

    The result is cached on disk, so never pass one with an address, which may hold a password.
    """
    try:
        return str(parse_requirement(requirement, ""))
    except UsageError:
        return ""


def _is_conda_build(url: str, project: Path) -> bool:
    """Say whether the URL is where conda once built a package, which `pip freeze` still shows."""
    path = Path(pip_format.as_path(url))
    is_foreign = path.is_absolute() and not path.is_relative_to(project) and "$" not in url
    return is_foreign and bool(re.search(r"conda|croot|feedstock|/work(/|$)|/ci[/_]", url))


def _is_path(text: str) -> bool:
    is_archive = (
        re.split(r"[;\[]", text)[0].strip().endswith(pip_format.ARCHIVES) and "@" not in text
    )
    return is_archive or bool(re.match(r"[./~]|file:|[A-Za-z]:\\|[\w.-]+[/\\]|\$\{PROJECT_R", text))


def _may_hold_on_linux(marker: str, where: str) -> bool:
    condition = parse_requirement(f"package; {marker}", where).marker
    hosts = (
        {"python_version": f"3.{n}", "python_full_version": f"3.{n}.0", "platform_machine": machine}
        for n in range(6, 20)
        for machine in ("x86_64", "aarch64")
    )
    return not condition or any(condition.evaluate({**_LINUX, **host}) for host in hosts)


def read_pyproject(project: Path, folder: Path) -> Needs | None:
    """Return the needs in a `pyproject.toml`, or None if the file only configures tools."""
    content = content_of(folder)
    table = project_table(content)
    if "dependencies" not in table and "dependencies" not in table.get("dynamic", ()):
        return None
    collector = Collector(project)
    root = uv_project.workspace_root(project, folder)
    add_uv_settings(collector, content_of(root), root)
    add_package(collector, folder, ())
    _add_default_groups(collector, folder)
    if (folder / "poetry.lock").is_file():
        collector.constraints += poetry_pins(textfiles.read_toml(folder / "poetry.lock"))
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
    add_uv_settings(collector, content, script.parent)
    _add_dependencies(collector, content.get("dependencies", []), content, script)
    return collector.needs(script, python_specifier(content.get("requires-python"), script))


def read_package(project: Path, folder: Path, *, is_built: bool) -> Needs:
    """Return what the package in `folder` needs. `is_built` treats it like `-e FOLDER`."""
    collector = Collector(project)
    package = add_package(collector, folder, (), is_asked_for=is_built)
    setup = setup_in(folder)
    if not is_built and not (setup and setup.is_computed):
        collector.local_packages[package.path] = package._replace(build_key=None)
    return collector.needs(setup.file if setup else folder / "pyproject.toml")


def add_package(
    collector: Collector, path: Path, extras: Sequence[str], *, is_asked_for: bool = False
) -> LocalPackage:
    """Add a package of the project, and what it depends on."""
    package = describe_package(collector.project, path, is_asked_for=is_asked_for)
    known = collector.local_packages.get(package.path, package)
    collector.local_packages[package.path] = package._replace(
        extras=sorted({*known.extras, *extras})
    )
    content, file = content_of(path), path / "pyproject.toml"
    table, setup = project_table(content), setup_in(path)
    if collector.visit(path, None):
        _add_dependencies(collector, table.get("dependencies", []), content, file)
        if setup and "dependencies" not in table:
            _add_from_setup(collector, setup.requirements, setup.file)
    groups = {canonical(k): v for k, v in table.get("optional-dependencies", {}).items()}
    for extra in map(canonical, extras):
        if extra not in groups and not package.build_key:
            raise UsageError(f"{textfiles.shown(file)} has no optional dependencies `{extra}`")
        if collector.visit(path, extra):
            _add_dependencies(collector, groups.get(extra, []), content, file, extra)
            if setup and extra not in groups:
                _add_from_setup(collector, setup.extras.get(extra, ()), setup.file)
    return package


def _add_from_setup(collector: Collector, lines: Sequence[str], file: Path) -> None:
    """Add what setuptools will require, so that any framework there is planned for the host."""
    for line in lines:
        try:
            collector.add_line(line, textfiles.where(file, line), file.parent)
        except UsageError as error:  # old setuptools accepted lines that are now invalid
            collector.warnings.append(f"{error.message}, so it is passed over")


def _add_default_groups(collector: Collector, folder: Path) -> None:
    """Add the dependency groups that `uv run` installs, if this is a project of uv's."""
    content = content_of(folder)
    has_other_list = not collector.requirements and (folder / "requirements.txt").is_file()
    if uv_project.table_of(content) and not has_other_list:
        for group, lines in uv_project.default_groups(content).items():
            _add_dependencies(collector, lines, content, folder / "pyproject.toml", group)


def add_uv_settings(collector: Collector, content: Json, base: Path) -> None:
    """Add the settings of a file's `[tool.uv]`. They must come before its dependencies."""
    table = uv_project.table_of(content)
    collector.uv_settings |= uv_project.settings_in(table)
    _add_indexes(collector, table)
    for place in table.get("find-links", ()):
        collector.add_links(place, base)
    # An override is also a constraint, so that a framework is planned within it.
    limits = [*table.get("constraint-dependencies", ()), *table.get("override-dependencies", ())]
    collector.constraints += [line for line in limits if isinstance(line, str)]


def _add_indexes(collector: Collector, table: Json) -> None:
    # Keep the key even if every source is a folder: uv must follow those in a built package.
    if "sources" in table:
        collector.uv_settings.setdefault("sources", {})
    for index in table.get("index", ()):
        if "${" in index.get("url", ""):  # uv expands variables only in a requirements file
            option = "--index-url" if index.get("default") else "--extra-index-url"
            collector.index_options.append(f"{option} {index['url']}")
        elif index not in (known := collector.uv_settings.setdefault("index", [])):
            known.append(index)


def _add_dependencies(
    collector: Collector, lines: Any, content: Json, file: Path, section: str | None = None
) -> None:
    """Add one list of a file's dependencies. `section` names its extra or group, if any."""
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UsageError(f"{textfiles.where(file, 'dependencies')}: this must be a list of strings")
    root = uv_project.workspace_root(collector.project, file.parent)
    own_name = canonical(project_table(content).get("name", ""))
    _add_indexes(collector, uv_project.table_of(content))
    overridden = {name_of(str(o)) for o in collector.uv_settings.get("override-dependencies", ())}
    for line in lines:
        where, name = textfiles.where(file, line), name_of(line)
        base, table = file.parent, uv_project.table_of(content)
        if root != base and not uv_project.sources_for(name, table, section):
            base, table = root, uv_project.table_of(content_of(root))  # inherit the root's sources
        sources = uv_project.sources_for(name, table, section)
        source = sources[0] if len(sources) == 1 else {}
        if source.get("workspace"):
            if not (member := uv_project.members(root).get(name)):
                raise UsageError(
                    f"{where}: {name} is in no workspace inside the project {collector.project}",
                    "run ferry from a project that holds the whole workspace",
                )
            source = {"path": member}
        if (name and name == own_name) or "path" in source:
            extras = sorted(parse_requirement(line, where).extras)
            collector.add_local(base / source.get("path", file.parent), extras, where)
        elif ("git" in source or "url" in source) and "marker" not in source:
            wanted = parse_requirement(line, where)
            brackets = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
            marker = f" ; {wanted.marker}" if wanted.marker else ""
            collector.add_line(f"{name}{brackets} @ {source_url(source)}{marker}", where, base)
        else:
            collector.add_line(name if name in overridden else line.strip(), where, base)
            usable = {None, *(i.get("name") for i in collector.uv_settings.get("index", ()))}
            if remote := [s for s in sources if "path" not in s and s.get("index") in usable]:
                collector.uv_settings.setdefault("sources", {})[name] = remote  # uv picks one
