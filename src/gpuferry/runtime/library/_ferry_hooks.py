"""Calls a function just after a module's import, so that a script can set variables before it."""

import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every task
if TYPE_CHECKING:
    from typing import Any, Callable


def after_import(name: str, action: "Callable[[Any], object]") -> None:
    """Call `action` with the module once it is imported, which may be at once."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: "Callable[[Any], object]") -> None:
        self._name = name
        self._action = action
        self._is_listening = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != self._name or not self._is_listening:
            return None
        from importlib.util import find_spec

        self._is_listening = False
        try:
            spec: "Any" = find_spec(name)
        finally:
            self._is_listening = True
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: "Any") -> None:
                execute(module)
                if self._is_listening:
                    self._is_listening = False
                    self._action(sys.modules[name])

            spec.loader.exec_module = execute_and_act
        return spec
