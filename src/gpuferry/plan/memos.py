"""Caches a function's results on disk, so that a launch need not import a slow library."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path

from gpuferry.core.system import files
from gpuferry.plan import homes

_Translation = Callable[[str], str]

_MAX_BYTES = 200_000


def remembered(library: str) -> Callable[[_Translation], _Translation]:
    """Cache a function whose result depends only on its text, its own code and `library`."""

    def decorate(translate: _Translation) -> _Translation:
        @cache
        def memo() -> _Memo:
            spec = find_spec(library)
            sources = filter(None, (translate.__code__.co_filename, spec.origin if spec else None))
            version = [os.stat(path).st_ctime_ns for path in sources if os.path.exists(path)]
            return _Memo(homes.cache_folder() / "memos" / f"{library}.jsonl", repr(version))

        return wraps(translate)(lambda text: memo().answer(text, translate))

    return decorate


class _Memo:
    def __init__(self, path: Path, version: str) -> None:
        self._path = path
        self._version = version
        self._answers: dict[str, str] = {}
        with suppress(OSError):
            if path.stat().st_size > _MAX_BYTES:
                path.unlink()
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # cut short by a full disk
                    its_version, text, answer = json.loads(line)
                    if its_version == version:
                        self._answers[text] = answer

    def answer(self, text: str, translate: _Translation) -> str:
        if text not in self._answers:
            self._answers[text] = translate(text)
            with suppress(OSError):
                files.private_folder(self._path.parent)
                with open(self._path, "a") as file:
                    print(json.dumps([self._version, text, self._answers[text]]), file=file)
        return self._answers[text]
