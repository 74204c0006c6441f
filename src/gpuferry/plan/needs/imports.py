"""Follows a program's imports through the project, and infers packages from the external ones."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuferry.core.model.package_names import canonical, name_of
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.needs import hydra, keras, names
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.needs.reach import Code, Import, Reach, Tracer
from gpuferry.plan.program import MODULE, Program

# The host's Python may be older or newer than this one.
_STANDARD = sys.stdlib_module_names | {"__main__", "distutils", "imp", "tomllib", "cgi", "imghdr"}
_STANDARD |= {"BaseHTTPServer", "ConfigParser", "Queue", "SocketServer", "StringIO", "__builtin__"}
_STANDARD |= {"cPickle", "cStringIO", "httplib", "urllib2", "urlparse"}


def infer(
    project: Path,
    folder: Path,
    program: Program,
    roots: Sequence[Path],
    extras: Sequence[str],
    entry_points: Sequence[str] = (),
) -> Needs:
    """Return what the program's imports need. `extras` are the requirements already given."""
    reader = _read(project, folder, program, roots, entry_points)
    given = set(map(name_of, extras))
    wanted, unknown = reader.packages(), reader.unknown()
    sure = [*given, *(package for package, reach in wanted.items() if reach == Reach.SURE)]
    frameworks = set(filter(None, map(names.framework_of, sure)))
    common = {names.common_package_for(module) for module in reader.modules}
    chosen, left_out = [], []
    for package, reach in sorted(wanted.items()):
        if reach == Reach.SURE or _is_worth_it(package, reach, package in common, frameworks):
            chosen.append(package)
        elif canonical(package) not in given and (
            reach == Reach.MAYBE or names.framework_of(package)
        ):
            left_out.append(package)
    needs = Needs(
        "the imports",
        requirements=[*chosen, *reader.bounds()],
        warnings=list(_warnings([n for n in unknown if canonical(n) not in given], left_out)),
    )
    return keras.with_settings_in(reader.texts.values(), needs)


def _is_worth_it(package: str, reach: Reach, is_common: bool, frameworks: set[str]) -> bool:
    """Say whether to install a package that may never be imported.

    `frameworks` are those that are sure to be imported. A second framework costs gigabytes and
    limits the first one's versions, and an uncommon package might fail to build.
    """
    framework = names.framework_of(package)
    if not framework or framework in frameworks:
        return is_common
    return is_common and not frameworks and reach > Reach.NEVER


def _warnings(unknown: Sequence[str], left_out: Sequence[str]) -> Iterator[str]:
    if unknown:
        yield (
            f"not installing {', '.join(unknown)}: ferry does not guess which package provides an "
            "import; use --with PACKAGE, or a requirements.txt"
        )
    if left_out:
        yield (
            f"not installing {', '.join(left_out)}, which the job may never import; "
            f"if it does, use --with {left_out[0]}" + (" and so on" if left_out[1:] else "")
        )


def surely_imported(
    project: Path, folder: Path, program: Program, roots: Sequence[Path]
) -> set[str]:
    """Return the top-level modules from outside the project that the program is sure to import."""
    modules = _read(project, folder, program, roots).modules
    return {name.partition(".")[0] for name, reach in modules.items() if reach == Reach.SURE}


def own_code(project: Path, folder: Path, program: Program) -> tuple[str, set[str]]:
    """Return the text of the project's modules that the program imports, and external names."""
    reader = _read(project, folder, program, [project / "src"])
    return "\n".join(reader.texts.values()), reader.foreign


def reached_from(
    project: Path, scripts: Sequence[Path], roots: Sequence[Path]
) -> tuple[list[Path], set[str]]:
    """Return the scripts with the project's files that they import, and external modules' names."""
    reader = _Reader(project, list(roots))
    for script in scripts:
        reader.add_script(script)
    reader.tracer.run()
    return list(reader.texts), reader.foreign


def imported_by(project: Path, folder: Path, module: str) -> list[str]:
    """Return the modules from outside the project that importing `module` is sure to import."""
    reader = _Reader(project, [folder, project / "src", project])
    reader.add_module(Import(module, folder), Reach.SURE)
    reader.tracer.run()
    return [name for name, reach in reader.modules.items() if reach == Reach.SURE]


def _read(
    project: Path,
    folder: Path,
    program: Program,
    roots: Sequence[Path],
    entry_points: Sequence[str] = (),
) -> "_Reader":
    run = [program.words[0]] if program.kind == MODULE else []
    if not program.in_python:
        run += re.findall(r"\bpython[0-9.]*(?: +-\w)* +-m +([\w.]+)", program.text(project))

    def trace(targets: Sequence[tuple[Import, Reach]]) -> _Reader:
        reader = _Reader(project, [folder, *roots, project])
        for script in program.python_scripts(project, folder):
            reader.add_script(script)
        for module in (*run, *entry_points):
            if module not in ("", "pip"):
                reader.add_main_module(module)
        for target, reach in targets:
            reader.add_module(target, reach)
        reader.tracer.run()
        return reader

    first = trace(())
    # Trace again from the start, since a Hydra target may be code that seemed unused.
    targets = list(hydra.targets(project, first.texts)) if "hydra" in first.foreign else []
    return trace(targets) if targets else first


class _Reader:
    """Finds the project's files for the tracer, and records the imports that lead out of it."""

    def __init__(self, project: Path, search_path: list[Path]) -> None:
        self.tracer = Tracer(self._follow)
        self.modules: dict[str, Reach] = {}  # imports from outside the project and the stdlib
        self.texts: dict[Path, str] = {}
        self._project = project
        self._search_path = search_path
        self._trees: dict[Path, ast.Module] = {}
        self._homes: dict[str, Path | None] = {}
        self._main: set[Path] = set()

    @property
    def foreign(self) -> set[str]:
        return {module.partition(".")[0] for module in self.modules}

    def packages(self) -> dict[str, Reach]:
        """Return the known packages, each with the reach of its surest import."""
        found: list[tuple[str | None, Reach]] = []
        for module, reach in self.modules.items():
            top = module.partition(".")[0]
            found += [(names.package_for_import(name), reach) for name in {top, module}]
        # Late imports fail at a run's end, as results are saved, so a use in a branch is enough.
        used = [name for name, reach in self.tracer.names.items() if reach >= Reach.MAYBE]
        for top, reach in {(name.partition(".")[0], r) for name, r in self.modules.items()}:
            found += [(package, reach) for package in names.loaded_late(top, used)]
        return {package: reach for package, reach in sorted(found, key=lambda f: f[1]) if package}

    def bounds(self) -> list[str]:
        """Return the requirements that keep out releases in which a sure import would fail."""
        sure = (module for module, reach in self.modules.items() if reach == Reach.SURE)
        return sorted(set(filter(None, map(names.releases_with, sure))))

    def unknown(self) -> list[str]:
        needed = (module for module, reach in self.modules.items() if reach >= Reach.MAYBE)
        return sorted({m.partition(".")[0] for m in needed if not names.package_for_import(m)})

    def add_script(self, path: Path) -> None:
        self._search_path.insert(0, path.parent)
        self._main.add(path)
        for code in self._code_in([path]):
            self.tracer.add(code, Reach.SURE)

    def add_main_module(self, module: str) -> None:
        if home := self._home_of(module):
            path = home.joinpath(*module.split("."))
            self._main |= {path.parent / f"{path.name}.py", path / "__main__.py"}
        self.add_module(Import(f"{module}.__main__", self._project), Reach.SURE)

    def add_module(self, found: Import, reach: Reach) -> None:
        """Add an import that no code shows, and assume that the imported name is called."""
        name = ast.Name(found.module.removesuffix(".__main__").rpartition(".")[2], ast.Load())
        for code in (*self._follow(found, reach), Code(name, found.path)):
            self.tracer.add(code, reach)

    def _follow(self, found: Import, reach: Reach) -> list[Code]:
        top = found.module.partition(".")[0]
        if found.level:
            home: Path | None = found.path.parent.joinpath(*[".."] * (found.level - 1)).resolve()
        elif top in _STANDARD or top == "gpuferry":  # ferry supplies what a job needs of these
            return []
        else:
            home = self._home_of(found.module)
        if home is None:
            self.modules[found.module] = max(reach, self.modules.get(found.module, reach))
            return []
        paths = []
        for name in filter(None, found.module.split(".")):
            paths += [home / f"{name}.py", home / name / "__init__.py"]
            home /= name
        return self._code_in(paths)

    def _home_of(self, module: str) -> Path | None:
        """Return the folder from which the project itself provides the module, if it does."""
        top = module.partition(".")[0]
        if top not in self._homes:
            self._homes[top] = next(self._homes_of(top, module), None)
        return self._homes[top]

    def _homes_of(self, top: str, module: str) -> Iterator[Path]:
        for folder in self._search_path:
            if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
                yield folder
        # A bare folder is only a namespace: `wandb/`, full of logs, does not hide the package.
        if names.common_package_for(module):
            return
        is_known = names.package_for_import(module)
        for folder in self._search_path:
            if (folder / top).is_dir() and (not is_known or any((folder / top).glob("*.py"))):
                yield folder
        # Perhaps the script extends sys.path to find it.
        if not is_known or any("sys.path" in text for text in self.texts.values()):
            yield from (path.parent for path in self._project.glob(f"*/{top}.py"))
            for pattern in (f"*/{top}/__init__.py", f"*/*/{top}/__init__.py"):
                yield from (path.parents[1] for path in self._project.glob(pattern))

    def _code_in(self, paths: Sequence[Path]) -> list[Code]:
        for path in paths:
            if path not in self.texts and path.is_file():
                self.texts[path] = _code_of(path)
                self._trees[path] = _parse(self.texts[path])
        return [Code(self._trees[p], p, p in self._main) for p in paths if p in self._trees]


def _code_of(path: Path) -> str:
    if path.suffix != ".ipynb":
        return textfiles.read_text(path)
    from gpuferry.plan import program

    try:
        return program.notebook_code(path)
    except UsageError:  # a broken notebook nearby; the one that runs was checked already
        return ""


def _parse(text: str) -> ast.Module:
    """Parse the text or, where that fails as it does on newer syntax, only its import lines."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError):
            found = re.findall(r"^\s*(?:from|import) +([A-Za-z_][\w.]*)", text, re.MULTILINE)
            return ast.Module([ast.Import([ast.alias(name)]) for name in found], [])
