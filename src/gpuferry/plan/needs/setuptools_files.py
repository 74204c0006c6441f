"""Reads what `setup.cfg` and `setup.py` say of a package, without running anything."""

import ast
import configparser
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.core.model.package_names import canonical
from gpuferry.plan import textfiles

_ENTRY_POINT = re.compile(r"([\w.-]+) *= *([\w.]+):[A-Za-z_]")


class Setup(NamedTuple):
    """The part of a package's metadata that can be read without building the package."""

    file: Path  # the file that lists the requirements
    name: str | None = None
    source_folder: str | None = None
    requirements: Sequence[str] = ()  # as lines of a requirements file
    extras: Mapping[str, Sequence[str]] = {}
    is_computed: bool = False  # code computes the list, so `requirements` may be incomplete
    commands: Mapping[str, str] = {}  # the module that each command runs, or "" for a script


def read(folder: Path) -> Setup | None:
    """Return what the files in `folder` say. As in setuptools, `setup.py` overrides `setup.cfg`."""
    readers = ((folder / "setup.cfg", _from_config), (folder / "setup.py", _from_code))
    found = [reader(path) for path, reader in readers if path.is_file()]
    if not found:
        return None
    merged = found[0]._replace(**{k: value for k, value in found[-1]._asdict().items() if value})
    has_own_list = found[-1].requirements or found[-1].is_computed
    return merged if has_own_list else merged._replace(file=found[0].file)


def _from_config(path: Path) -> Setup:
    config = configparser.RawConfigParser(strict=False, inline_comment_prefixes=["#"])
    text = textfiles.read_text(path)
    try:
        config.read_string(text)
    except configparser.Error:  # a warning later lists the file as unread
        return Setup(path)

    def section(name: str) -> dict[str, str]:
        items = config.items(name) if config.has_section(name) else ()
        return {key.replace("-", "_"): value for key, value in items}

    def lines(value: str) -> list[str]:
        if value.startswith("file:"):
            return [f"-r {name.strip()}" for name in value.removeprefix("file:").split(",")]
        return _lines(value if "\n" in value else value.split(";"))

    options = section("options")
    source_folder = re.search(r"(?m)^\s*=\s*(\S+)", options.get("package_dir", ""))
    entry_points = section("options.entry_points").get("console_scripts", "")
    return Setup(
        path,
        name=section("metadata").get("name"),
        source_folder=source_folder[1] if source_folder else None,
        requirements=lines(options.get("install_requires", "")),
        extras={canonical(k): lines(v) for k, v in section("options.extras_require").items()},
        commands=_commands([entry_points], re.findall(r"[^\s,]+", options.get("scripts", ""))),
    )


def _from_code(path: Path) -> Setup:
    try:
        code = _Code(textfiles.read_text(path))
    except (SyntaxError, ValueError):  # a warning later lists the file as unread
        return Setup(path)
    listed = code.literal("install_requires", (list, tuple, str))
    is_computed = False
    if listed is None and (parts := code.parts_of("install_requires")):
        # Code that computes the list mostly reads a file, but may add a list or a package to it.
        named = [name for name in _strings(parts) if _is_list_file(path.parent, name)]
        listed = [f'-r "{name}"' for name in named] if len(named) == 1 else []
        is_computed = not listed or any(map(_adds_a_string, parts))
    folders = code.literal("package_dir", dict) or {}
    extras = code.literal("extras_require", dict) or {}
    return Setup(
        path,
        name=code.literal("name", str),
        source_folder=str(folders[""]) if "" in folders else None,
        requirements=_lines(listed or ()),
        extras={canonical(str(name)): _lines(lines) for name, lines in extras.items()},
        is_computed=is_computed or any(str(name).startswith(":") for name in extras),
        commands=_commands(
            _strings(code.parts_of("entry_points")), _strings(code.parts_of("scripts"))
        ),
    )


class _Code:
    """Traces the arguments of `setup()` back through a file's variables and functions."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._nodes = list(ast.walk(ast.parse(text)))

    def literal(self, argument: str, kinds: type | tuple[type, ...]) -> Any:
        """Return an argument that is written out, in the call or in a variable set only once."""
        values = self._values_of(argument)
        if len(values) == 1 and isinstance(values[0], ast.Name):
            values = list(self._sources_of(values[0].id))
        with suppress(ValueError, TypeError):
            if len(values) == 1 and isinstance(values[0], ast.expr):
                value = ast.literal_eval(values[0])
                return value if isinstance(value, kinds) else None
        return None

    def parts_of(self, argument: str) -> list[ast.AST]:
        """Return every piece of code that the argument's value may come from."""
        parts: list[ast.AST] = []
        pending, followed = self._values_of(argument), set()
        while pending:
            for node in ast.walk(pending.pop()):
                parts.append(node)
                if isinstance(node, ast.Name) and node.id not in followed:
                    followed.add(node.id)
                    pending += self._sources_of(node.id)
        return parts

    def _values_of(self, argument: str) -> list[ast.AST]:
        """Return what is given for the argument, to `setup()` or in a dict of its arguments."""
        values: list[ast.AST] = []
        for node in self._nodes:
            if isinstance(node, ast.Call):
                given = [word.value for word in node.keywords if word.arg == argument]
                values += [v for v in given if ast.unparse(node.func).endswith(("setup", "dict"))]
            elif isinstance(node, ast.Dict):
                pairs = zip(node.keys, node.values, strict=True)
                values += [value for key, value in pairs if _strings([key]) == [argument]]
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
                values += [node] if _strings([node.targets[0].slice]) == [argument] else []
        return values

    def _sources_of(self, name: str) -> Iterator[ast.AST]:
        """Yield the code that defines or changes a name."""
        for node in self._nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=target)], value=value) if target == name:
                    yield value
                case ast.AnnAssign(ast.Name(id=target), value=ast.expr() as value) if (
                    target == name
                ):
                    yield value
                case ast.FunctionDef(name=target) if target == name:
                    yield node
                case ast.Assign(targets) if any(_mentions(target, name) for target in targets):
                    yield node
                case ast.AugAssign(ast.Name(id=target)) if target == name:
                    yield node
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(id=target)))) if target == name:
                    yield node
                case ast.For(target, source) | ast.withitem(source, ast.expr() as target) if (
                    _mentions(target, name)
                ):
                    yield source


def _mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(inner, ast.Name) and inner.id == name for inner in ast.walk(node))


def _adds_a_string(node: ast.AST) -> bool:
    match node:
        case ast.List(items) | ast.Call(ast.Attribute(attr="append" | "insert"), items):
            return any(text[:1].isalpha() for text in _strings(items))
    return False


def _strings(nodes: Sequence[ast.AST | None]) -> list[str]:
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def _is_list_file(folder: Path, name: str) -> bool:
    is_likely = re.fullmatch(r"(?i).*(req|dep)[\w./-]*\.(txt|in|pip)", name)
    return bool(is_likely) and os.path.isfile(folder / name)


def _lines(value: Any) -> list[str]:
    text = "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.split("\n"))))


def _commands(entry_points: Sequence[str], scripts: Sequence[str]) -> dict[str, str]:
    named = {os.path.basename(script): "" for script in scripts}
    return named | dict(_ENTRY_POINT.findall("\n".join(entry_points)))
