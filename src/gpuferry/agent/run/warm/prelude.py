"""Finds the imports that a warmer can do ahead: those before a script's first side effect.

The script is read and never run. What is not known to be harmless counts as harmful.
"""

from __future__ import annotations

import ast
import os
import shlex
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Mapping, Sequence

from gpuferry.agent.run.warm import ColdStart

FRAMEWORKS = frozenset({"tensorflow", "keras", "tf_keras", "torch", "jax"})
# Importing these reads nothing of a job's but its variables, and starts nothing.
_COMPANIONS = frozenset(
    {
        *("numpy", "scipy", "pandas", "sklearn", "matplotlib", "PIL", "h5py", "yaml", "tqdm"),
        *("absl", "click", "einops", "torchvision", "flax", "optax", "typing_extensions"),
    }
)
_PLAIN_DECORATORS = frozenset(
    {"abstractmethod", "classmethod", "dataclass", "property", "staticmethod"}
)
_PLAIN_CALLS = frozenset({"Path", "resolve", "abspath", "dirname", "join", "getenv", "getLogger"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def imports_ahead(
    command: Sequence[str], folders: Sequence[Path], top: Path, variables: Mapping[str, str]
) -> list[str]:
    """Return the modules to import ahead, or raise `ColdStart` if they include no framework.

    `command` is an absolute script or `-m`, and `folders` are the project's part of `sys.path`.
    """
    reader = _Reader(folders, top, variables)
    try:
        if command[0] == "-m":
            reader.run_module(command[1])
        else:
            reader.read(Path(command[0]))
    except ColdStart:
        if not reader.has_framework:
            raise
    if not reader.has_framework:
        raise ColdStart("it does not begin by importing TensorFlow, Keras, PyTorch or JAX")
    return reader.modules


def module_file(name: str, folders: Sequence[Path]) -> Path | None:
    stems = (folder.joinpath(*name.split(".")) for folder in folders)
    files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
    return next((file for file in files if file.is_file()), None)


class _Reader:
    """Follows imports in the order of execution, and raises `ColdStart` where it has to stop."""

    def __init__(self, folders: Sequence[Path], top: Path, variables: Mapping[str, str]) -> None:
        self.modules: list[str] = []
        self._folders = folders
        self._top = top
        self._variables = variables
        self._seen: set[Path] = set()

    @property
    def has_framework(self) -> bool:
        return any(name.partition(".")[0] in FRAMEWORKS for name in self.modules)

    def run_module(self, name: str) -> None:
        if not self._read_local(name, self._folders, ["__main__"]):
            raise ColdStart(f"the module {name} is not in the project")

    def read(self, file: Path) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        shown = os.path.relpath(file, self._top)
        statements, unreadable_line = _parse(file)
        for statement in statements:
            place = f"{shown}:{statement.lineno}"
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(alias.name, [], place)
            elif isinstance(statement, ast.ImportFrom):
                names = [alias.name for alias in statement.names]
                if statement.level:
                    package = file.parents[statement.level - 1]
                    self._read_local(statement.module or "", [package], names)
                else:
                    self._import(statement.module or "", names, place)
            elif setting := _variable_set_by(statement):
                self._check_setting(*setting, place)
            elif not _is_inert(statement):
                raise ColdStart(f"{place} runs before any framework is imported; import that first")
        if unreadable_line:
            raise ColdStart(
                f"{shown}:{unreadable_line} is not Python that ferry can read on this host"
            )

    def _import(self, name: str, members: Sequence[str], place: str) -> None:
        package = name.partition(".")[0]
        if self._read_local(name, self._folders, members) or _is_standard(package):
            return
        if package not in FRAMEWORKS | _COMPANIONS:
            raise ColdStart(f"{place} imports {package} before any framework; import that first")
        if name not in self.modules:
            self.modules.append(name)

    def _read_local(self, name: str, folders: Sequence[Path], members: Sequence[str]) -> bool:
        parts = name.split(".")
        parents = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        names = [*parents, *(f"{name}.{member}" for member in members)]
        files = [file for each in names if (file := module_file(each, folders))]
        for file in files:
            self.read(file)
        return bool(files)

    def _check_setting(self, name: str, value: str, place: str) -> None:
        if self._variables.get(name) == value:
            return
        why = f"{place} sets {name} before the framework is imported"
        if name == "CUDA_VISIBLE_DEVICES":
            raise ColdStart(f"{why}; that line can go, since ferry sets it")
        raise ColdStart(f"{why}; with --env {shlex.quote(f'{name}={value}')} it can start warm")


def _parse(file: Path) -> tuple[list[ast.stmt], int | None]:
    """Return the statements that this Python can parse, and the first line that it cannot.

    This Python may be older than the job's.
    """
    lines = file.read_bytes().splitlines(keepends=True)
    unreadable_line = None
    while True:
        try:
            return ast.parse(b"".join(lines)).body, unreadable_line
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or 1
            unreadable_line = unreadable_line or line
            del lines[min(line, len(lines)) - 1 :]


def _is_standard(package: str) -> bool:
    library = os.path.dirname(os.__file__)
    folders = [library, os.path.join(library, "lib-dynload")]
    return package in sys.builtin_module_names or bool(PathFinder.find_spec(package, folders))


def _variable_set_by(statement: ast.stmt) -> tuple[str, str] | None:
    """Return the name and value from a statement of the form `os.environ["NAME"] = "value"`."""
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target = statement.targets[0]
    if not (isinstance(target, ast.Subscript) and _last_name(target.value) == "environ"):
        return None
    key = target.slice
    if sys.version_info < (3, 9):
        key = key.value  # before Python 3.9, the key is wrapped in an `ast.Index`
    name, value = (getattr(node, "value", None) for node in (key, statement.value))
    return (name, value) if isinstance(name, str) and isinstance(value, str) else None


def _is_inert(statement: ast.stmt) -> bool:
    """Say whether the statement only gives names to things."""
    if isinstance(statement, ast.If):
        return _last_name(statement.test) == "TYPE_CHECKING" and not statement.orelse
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        if any(_last_name(node) not in _PLAIN_DECORATORS for node in statement.decorator_list):
            return False
        if isinstance(statement, ast.ClassDef):
            header = [*statement.bases, *statement.keywords]
            return not any(map(_has_effects, header)) and all(map(_is_inert, statement.body))
        return not any(map(_has_effects, filter(None, [statement.args, statement.returns])))
    is_simple = isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass))
    return is_simple and not _has_effects(statement)


def _has_effects(tree: ast.AST) -> bool:
    """Say whether the code calls something, or stores into an attribute or an item."""
    return any(
        (isinstance(node, ast.Call) and _last_name(node.func) not in _PLAIN_CALLS)
        or (isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store))
        for node in ast.walk(tree)
    )


def _last_name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
