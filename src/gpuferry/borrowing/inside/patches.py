"""Patches other people's modules in a way that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any


@functools.lru_cache(None)
def internal(name: str) -> Any:
    return import_module(f"tensorflow.python.{name}")


class Patches:
    def __init__(self) -> None:
        self._undoing = ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.on_undo(setattr, owner, name, vars(owner)[name])
        else:
            self.on_undo(delattr, owner, name)
        setattr(owner, name, value)

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Return a decorator that replaces `owner.name`.

        The decorated function gets the original as its first argument.
        """
        original = getattr(owner, name)

        def replace(function: Callable[..., Any]) -> None:
            @functools.wraps(original)
            def patched(*arguments: Any, **keywords: Any) -> Any:
                return function(original, *arguments, **keywords)

            self.set(owner, name, patched)

        return replace

    def on_undo(self, action: Callable[..., object], *arguments: Any) -> None:
        self._undoing.callback(action, *arguments)

    def undo(self) -> None:
        self._undoing.close()
