"""Finds the file that says what a program needs. Each reader is imported only if it is used."""

import copy
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from gpuferry.core.model.package_names import canonical, name_of
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.needs import cuda_code, keras, tensorflow_1, unlisted, unread
from gpuferry.plan.needs.model import HAS_VERSION, Needs
from gpuferry.plan.program import BINARY, CUDA, MODULE, NOTEBOOK, SERVICE, Program
from gpuferry.plan.spec import Spec

_IGNITE_CLIENT = "pyignite>=0.5"
_PACKAGE_FILES = ("pyproject.toml", "setup.py")
_VARIANT = "-(headless|cpu|gpu)$"


def for_spec(spec: Spec, sent: Collection[str] = ()) -> Needs:
    """Return what the job needs. `sent` has the paths of the project's files that go with it."""
    toolchain = cuda_code.toolchain_for(spec, sent)
    if spec.program.kind in (CUDA, BINARY):
        return Needs(toolchain=toolchain)
    needs = _of_python_program(spec)
    return needs._replace(
        toolchain=toolchain, activates=spec.program.activates(spec.project, spec.folder)
    )


def _of_python_program(spec: Spec) -> Needs:
    if spec.options.has_own_interpreter:  # a Python that is used as it is has its own packages
        if "requirements" in spec.typed:
            raise UsageError(
                "--requirements cannot add to an image or to a Python that is used as it is",
                "--python with a version, so that ferry builds an environment",
            )
        return _own_package(spec.project)._replace(python=None)
    extras = [*spec.options.with_, *_shard_readers(spec)]
    needs = discover(spec.project, spec.folder, spec.program, extras, spec.options.requirements)
    needs = unlisted.add_frameworks(needs, spec)
    needs = needs._replace(requirements=[*needs.requirements, *spec.program.runners])
    if keras.is_used(needs, spec.options):
        scripts = spec.program.python_scripts(spec.project, spec.project / spec.folder)
        code = [spec.program.text(spec.project), *map(textfiles.read_text, scripts)]
        needs = keras.with_settings_in(code, needs)
    needs = with_what_options_add(needs._replace(runners=spec.program.runners), spec)
    needs = tensorflow_1.recognise(needs, spec)
    return needs._replace(warnings=[*needs.warnings, *_unknown_versions(spec.project, needs)])


def _unknown_versions(project: Path, needs: Needs) -> list[str]:
    """Return a warning for each package that is not built, but takes its version from git."""
    unbuilt = [p for p in needs.local_packages if p.name and p.version == "0" and not p.build_key]
    if not unbuilt:
        return []
    from gpuferry.plan.needs import pyproject

    return [
        f"{package.name} is not built, so the job sees 0 as its version; "
        f"--with {package.name} builds it, with the version that git gives"
        for package in unbuilt
        if pyproject.takes_version_from_git(project / package.path)
    ]


def with_what_options_add(needs: Needs, spec: Spec) -> Needs:
    for extra in spec.options.with_:
        is_list = extra.endswith((".txt", ".yml", ".yaml"))
        if is_list and (spec.project / spec.folder / extra).is_file():
            raise UsageError(f"--with takes a package, and not {extra}", f"--requirements {extra}")
    readers = [reader for reader in _shard_readers(spec) if reader not in needs.requirements]
    needs = _with_own_extras(needs._replace(requirements=[*needs.requirements, *readers]), spec)
    return keras.with_backend(needs, spec.options) if keras.is_used(needs, spec.options) else needs


def _shard_readers(spec: Spec) -> list[str]:
    """Return the packages that `--shards` needs to read its data."""
    if not spec.options.shards or spec.options.has_own_interpreter:
        return []
    from gpuferry.core.model.ignite import Cache

    return [_IGNITE_CLIENT] if Cache.named_by(spec.options.shards) else []


def _with_own_extras(needs: Needs, spec: Spec) -> Needs:
    """Add what `--with` asks of the project itself, as `.[train]` or by its name."""
    own = [extra for extra in spec.options.with_ if needs.is_local(extra)]
    if not own:
        return needs
    from gpuferry.plan.needs.requirements import Collector

    collector = Collector(spec.project)
    collector.uv_settings = copy.deepcopy(dict(needs.uv_settings))
    for line in own:
        name, bracket, extras = line.partition("[")
        path = needs.local_path_of(name) or _path_of_package(name, spec)
        collector.add_line(f"./{path}{bracket}{extras}", "--with", spec.project)
    others = [p for p in needs.local_packages if p.path not in collector.local_packages]
    return needs._replace(
        requirements=list(dict.fromkeys([*needs.requirements, *collector.requirements])),
        local_packages=[*others, *collector.local_packages.values()],
        uv_settings=collector.uv_settings,
    )


def _path_of_package(typed: str, spec: Spec) -> str:
    """Return the package's path in the project. Try `typed` from the current folder first."""
    nearer = spec.project / spec.folder / typed
    is_there = nearer.is_file() or any((nearer / name).is_file() for name in _PACKAGE_FILES)
    return os.path.normpath(os.path.join(spec.folder, typed)) if is_there else typed


def discover(
    project: Path,
    folder: str,
    program: Program,
    extras: Sequence[str] = (),
    named: str | None = None,
) -> Needs:
    """Read the `named` file, else the script's block, else the nearest file, else the imports."""
    start = _nearest_folder(project, project / folder, program)
    folders = [f for f in (start, *start.parents) if f.is_relative_to(project)]
    listed_in = (read(project, f) for read in (_from_folder, _from_other_conda) for f in folders)
    needs = _from_file(project, project / named) if named else None
    needs = needs or _from_script(project, project / folder, program)
    needs = needs or next(filter(None, listed_in), None)
    own, in_cells = _own_package(project), _from_notebook(project, program)
    of_command, entry_modules = _from_own_command(project, folders, program, needs)
    if needs is None:
        from gpuferry.plan.needs import imports

        roots = [project / path for package in own.local_packages for path in package.import_paths]
        declared = of_command if entry_modules else _install_requires(project)
        roots += [project / path for p in declared.local_packages for path in p.import_paths]
        given = [*extras, *declared.requirements, *in_cells.requirements]
        inferred = imports.infer(project, project / folder, program, roots, given, entry_modules)
        needs = _joined(declared, inferred)
    elif entry_modules:
        needs = _joined(needs, of_command)
    needs = _joined(in_cells, needs)
    listed = {package.path for package in needs.local_packages}
    return needs._replace(
        python=_pinned_python(folders, needs.python) or needs.python or own.python,
        files_unread=() if named else unread.files_in(project, folders, needs.files_read),
        local_packages=[
            *needs.local_packages,
            *(package for package in own.local_packages if package.path not in listed),
        ],
    )


def _nearest_folder(project: Path, here: Path, program: Program) -> Path:
    """Return the folder of the program's file, or of the project's module that `-m` names."""
    if program.kind == MODULE:
        module = here.joinpath(*program.words[0].split("."))
        if module.is_dir() or (module.parent / f"{module.name}.py").is_file():
            return module if module.is_dir() else module.parent
    return (project / program.path).parent if program.path else here


def _from_script(project: Path, folder: Path, program: Program) -> Needs | None:
    for script in program.python_scripts(project, folder) if program.kind != SERVICE else ():
        if script.suffix == ".py" and "# /// script" in (text := textfiles.read_text(script)):
            from gpuferry.plan.needs import requirements

            return requirements.read_script_block(project, script, text)
    return None


def _from_folder(project: Path, folder: Path) -> Needs | None:
    """Read the first of the folder's usual files that lists something."""
    if _is_pixi_project(folder) and not (folder / "uv.lock").is_file():
        from gpuferry.plan.needs import pixi

        return pixi.read(project, folder)
    declared = None
    if (folder / "pyproject.toml").is_file():
        from gpuferry.plan.needs import requirements, uv_project

        root = uv_project.workspace_root(project, folder)
        if (root / "uv.lock").is_file():
            from gpuferry.plan.needs import uv_lock

            return uv_lock.read(project, root, folder)
        declared = requirements.read_pyproject(project, folder)
        if declared and (declared.requirements or declared.local_packages[0].build_key):
            return declared
    if (listed := _conda_file_in(folder) or folder / "requirements.txt").is_file():
        return _from_file(project, listed)
    if (folder / "Pipfile").is_file() or (folder / "Pipfile.lock").is_file():
        from gpuferry.plan.needs import pipfile

        if (needs := pipfile.read(project, folder)).requirements or needs.local_packages:
            return needs
    return declared


def _from_file(project: Path, path: Path) -> Needs:
    """Read a conda file, or a file in pip's format."""
    if unread.is_for_conda(path):
        from gpuferry.plan.needs import conda

        return conda.read(project, path)
    from gpuferry.plan.needs.requirements import Collector

    if path.suffix == ".toml" or path.name in ("Pipfile", "setup.py", "setup.cfg"):
        raise UsageError(
            f"--requirements takes a file in pip's or conda's format, which {path.name} is not",
            "leave the option out, or give --with . for the project's own package",
        )
    collector = Collector(project)
    collector.add_file(path)
    return collector.needs(path)


def _is_pixi_project(folder: Path) -> bool:
    in_pyproject = unread.matching(folder, r"pyproject\.toml", r"(?m)^\[tool\.pixi\b")
    return bool(in_pyproject) or (folder / "pixi.toml").is_file()


def _conda_file_in(folder: Path) -> Path | None:
    """Return the conda file that includes `requirements.txt`, or is used if that is missing."""
    listed = folder / "requirements.txt"
    if not listed.is_file():
        usual = (folder / "environment.yml", folder / "environment.yaml")
        return next(filter(Path.is_file, usual), None)
    found = unread.conda_files(folder)
    includes = r"(?m)^[^#\n]*(-r|--requirement)[ =]*(file:)?(\./)?requirements\.txt"
    return next(
        (f for f in found if f != listed and re.search(includes, textfiles.read_text(f))), None
    )


def _from_other_conda(project: Path, folder: Path) -> Needs | None:
    """Read the folder's conda file of an unusual name, if there is exactly one."""
    found = unread.conda_files(folder)
    return _from_file(project, found[0]) if len(found) == 1 else None


def _install_requires(project: Path) -> Needs:
    if not any((project / name).is_file() for name in ("setup.py", "setup.cfg")):
        return Needs()
    from gpuferry.plan.needs import requirements

    needs = requirements.read_package(project, project, is_built=False)
    return needs if needs.requirements or needs.local_packages[0].build_key else Needs()


def _from_own_command(
    project: Path, folders: Sequence[Path], program: Program, listed: Needs | None
) -> tuple[Needs, list[str]]:
    """Return the package whose commands the program runs, and the modules of those commands.

    A package that `listed` already builds is skipped.
    """
    built = {project / p.path for p in listed.local_packages if p.build_key} if listed else set()
    for folder in () if program.in_python else folders:
        if folder not in built and any((folder / name).is_file() for name in _PACKAGE_FILES):
            from gpuferry.plan.needs import pyproject, requirements

            words = set(
                re.findall(r"[\w./-]+", re.sub(r"(?m)(^|\s)#.*", "", program.text(project)))
            )
            commands = pyproject.commands_of(folder)
            if modules := [module for name, module in commands.items() if name in words]:
                return requirements.read_package(project, folder, is_built=True), modules
    return Needs(), []


def _from_notebook(project: Path, program: Program) -> Needs:
    if program.kind != NOTEBOOK or not program.path:
        return Needs()
    from gpuferry.plan.needs import notebooks

    return notebooks.read(project, project / program.path)


def _joined(first: Needs, second: Needs) -> Needs:
    """Combine two sources. Where both name a package, the first wins unless it has no version."""
    second = second._replace(
        python=second.python or first.python,
        conda_packages=second.conda_packages or first.conda_packages,
    )
    if not (first.requirements or first.local_packages or first.conda_packages):
        return second._replace(warnings=[*first.warnings, *second.warnings])
    names = set(map(_without_variant, first.requirements))
    pinned = {_without_variant(line) for line in first.requirements if HAS_VERSION.search(line)}
    # A bare name says no more than the first source does.
    others = [r for r in second.requirements if re.sub(_VARIANT, "", canonical(r)) not in names]
    others = [line for line in others if _without_variant(line) not in pinned]
    limits = [line for line in second.constraints if _without_variant(line) not in pinned]
    # If both sources describe a local package, prefer the description that has it built.
    built = {package.path for package in first.local_packages if package.build_key}
    packages = {p.path: p for p in second.local_packages if p.path not in built}
    return second._replace(
        source=f"{first.source} and {second.source}",
        requirements=[*first.requirements, *others],
        constraints=[*first.constraints, *limits],
        index_options=[*first.index_options, *second.index_options],
        local_packages=[
            *(package for package in first.local_packages if package.path not in packages),
            *packages.values(),
        ],
        uv_settings={**second.uv_settings, **first.uv_settings},
        warnings=[*first.warnings, *second.warnings],
        files_read=[*first.files_read, *second.files_read],
    )


def _without_variant(requirement: str) -> str:
    """Return the name that a package shares with its other builds, which would overwrite it."""
    return re.sub(_VARIANT, "", name_of(requirement) or requirement)


def _own_package(project: Path) -> Needs:
    if not any((project / name).is_file() for name in _PACKAGE_FILES):
        return Needs()
    from gpuferry.plan.needs import pyproject

    # The project's own package is built only if a requirements file asks for it.
    package = pyproject.describe_package(project, project)._replace(build_key=None)
    return Needs(python=pyproject.required_python(project), local_packages=[package])


def _pinned_python(folders: list[Path], required: str | None) -> str | None:
    """Return the minor version in `.python-version`, unless the requirements rule it out."""
    for path in (folder / ".python-version" for folder in folders):
        if path.is_file() and (match := re.search(r"^3\.\d+", textfiles.read_text(path), re.M)):
            from packaging.specifiers import SpecifierSet

            if required and required[0].isdigit():
                return None
            return match[0] if SpecifierSet(required or "").contains(f"{match[0]}.99") else None
    return None
