"""Pickles a call, and notes the modules and sources that it will need on the worker."""

import dis
import io
import linecache
from operator import methodcaller
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle


class Pickled(NamedTuple):
    content: bytes
    modules: set[str]  # the modules that the value refers to, or that its code imports
    sources: dict[str, list[str]]  # the pickled code's source lines by file name, for tracebacks


def pickled(value: object) -> Pickled:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    return Pickled(buffer.getvalue(), pickler.modules - {"__main__"}, pickler.sources)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and value.co_filename:
            self.modules.update(_imports_in(value))
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            # cloudpickle may leave the file's name out, and tracebacks need it.
            naming = methodcaller("replace", co_filename=value.co_filename)
            return naming, (value.replace(co_filename=""),)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        else:
            owner = value if callable(value) else type(value)
            self.modules.add(str(getattr(owner, "__module__", None) or "builtins"))
        return super().reducer_override(value)


def _imports_in(code: CodeType) -> list[str]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
