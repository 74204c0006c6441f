"""Works out how surely a program runs each of its imports.

A function counts as called where its name is used, in any file and on any object. That errs towards
installing too much, and needs no knowledge of types.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_WITHOUT_BRANCHES = (ast.expr, ast.Expr, ast.Import, ast.ImportFrom, ast.keyword)
_CALL_BY_NAME = {"Fire", "globals", "locals"}  # with these, any function may be called
_CATCH_IMPORTS = re.compile(r"\b(ImportError|ModuleNotFoundError|(Base)?Exception)\b")


class Reach(IntEnum):
    NEVER = 0  # in a function that nothing uses
    OPTIONAL = 1  # the code goes on if the import fails
    MAYBE = 2  # in a branch
    SURE = 3


class Code(NamedTuple):
    node: ast.AST
    path: Path
    is_main: bool = False  # its `__name__` is "__main__"


class Import(NamedTuple):
    module: str  # the dotted name; `from a import b` gives "a.b"
    path: Path  # the file with the import
    level: int = 0  # the number of dots before a relative import


class Tracer:
    """Visits code from the surest to the least sure, so that the first visit to anything decides.

    `follow` is told of each import, and returns the project's code that it runs.
    """

    def __init__(self, follow: Callable[[Import, Reach], Iterable[Code]]) -> None:
        self.names: dict[str, Reach] = {}  # of the variables and attributes that the code uses
        self._follow = follow
        self._pending: dict[Reach, list[Code]] = defaultdict(list)
        self._unused: dict[str, list[Code]] = defaultdict(list)
        self._entered: set[ast.AST] = set()

    def add(self, code: Code, reach: Reach) -> None:
        self._pending[reach].append(code)

    def run(self) -> None:
        for reach in sorted(Reach, reverse=True):
            while self._pending[reach]:
                self._visit(self._pending[reach].pop(), reach)
                if not self._pending[reach] and _CALL_BY_NAME & self.names.keys():
                    for name in list(self._unused):
                        self._pending[min(reach, Reach.MAYBE)] += self._unused.pop(name)

    def _visit(self, code: Code, reach: Reach) -> None:
        node = code.node
        if node in self._entered:
            return
        self._entered.add(node)
        is_plain = isinstance(node, _WITHOUT_BRANCHES)  # a fast path for most code
        for part in ast.walk(node) if is_plain else ():
            if isinstance(part, ast.Call | ast.Import | ast.ImportFrom):
                for found in _imports_of(part, code.path):
                    self._pending[reach] += self._follow(found, reach)
            elif (name := _name_used_by(part)) and name not in self.names:
                self.names[name] = reach
                self._pending[reach] += self._unused.pop(name, ())
        if isinstance(node, _Definition):
            self._define(code, node, reach)
        for child, limit in () if is_plain else _children(node, code.is_main):
            self.add(Code(child, code.path, code.is_main), min(reach, limit))

    def _define(self, code: Code, node: _Definition, reach: Reach) -> None:
        body = code._replace(node=ast.Module(node.body, []))
        is_special = node.name.startswith("__") and node.name.endswith("__")
        if node.name in self.names or is_special or (node.decorator_list and code.is_main):
            self.add(body, reach)
        else:
            self._unused[node.name].append(body)
            # A decorator may register it, and a framework calls the methods of a class by itself.
            is_called_unseen = node.decorator_list or _is_method(node)
            self.add(body, min(reach, Reach.MAYBE) if is_called_unseen else Reach.NEVER)


def _is_method(node: _Definition) -> bool:
    return not isinstance(node, ast.ClassDef) and any(a.arg == "self" for a in node.args.args[:1])


def _imports_of(node: ast.AST, path: Path) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, path) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (Import(f"{node.module or ''}.{a.name}", path, node.level) for a in node.names)
    elif isinstance(node, ast.Call) and _name_used_by(node.func) == "import_module":
        match node.args:
            case [ast.Constant(str(module))] if not module.startswith("."):
                yield Import(module, path)


def _name_used_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(attr=name) | ast.keyword(str(name)):
            return name
        case ast.alias(name, str()):  # `import NAME as OTHER` counts as a use of NAME
            return name
        case ast.Constant(str(name)) if name.isidentifier():  # as for `getattr`
            return name
    return None


def _children(node: ast.AST, is_main: bool) -> Iterator[tuple[ast.AST, Reach]]:
    """Yield the parts of a node that can run with it, and how surely each does at most."""
    limits: dict[str, Reach | None] = {}
    if isinstance(node, _Definition):
        limits = {"body": None}
    elif isinstance(node, ast.If):
        limits = dict(zip(("body", "orelse"), _branches(node.test, is_main), strict=True))
    elif isinstance(node, ast.Match):
        limits = {"cases": Reach.MAYBE}
    elif isinstance(node, ast.Try):
        body = Reach.OPTIONAL if any(map(_survives_import, node.handlers)) else Reach.SURE
        # A `try` around a call is there for other errors than a missing package.
        is_for_imports = any(isinstance(s, ast.Import | ast.ImportFrom) for s in ast.walk(node))
        limits = {"body": body if is_for_imports else Reach.SURE, "handlers": Reach.MAYBE}
    elif isinstance(node, ast.Assign) and _name_of_target(node) == "__all__":
        return
    for field, value in ast.iter_fields(node):
        if (limit := limits.get(field, Reach.SURE)) is not None:
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and child._fields:
                    yield child, limit


def _name_of_target(node: ast.Assign) -> str | None:
    return node.targets[0].id if isinstance(node.targets[0], ast.Name) else None


def _branches(test: ast.expr, is_main: bool) -> tuple[Reach | None, Reach | None]:
    """Return how surely a condition's two branches run, or None for one that cannot."""
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return (Reach.SURE, None) if is_main else (Reach.NEVER, Reach.SURE)
        case ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return None, Reach.SURE
        case ast.Constant(value):
            return (Reach.SURE, None) if value else (None, Reach.SURE)
    return Reach.MAYBE, Reach.MAYBE


def _survives_import(handler: ast.ExceptHandler) -> bool:
    """Say whether the handler catches a failed import, and lets the program go on."""
    last = handler.body[-1]
    call = last.value if isinstance(last, ast.Expr) else None
    exits = isinstance(call, ast.Call) and _name_used_by(call.func) in ("exit", "quit")
    catches = handler.type is None or _CATCH_IMPORTS.search(ast.unparse(handler.type))
    return bool(catches) and not (exits or isinstance(last, ast.Raise))
