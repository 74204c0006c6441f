"""Answers kept on disk, because the library that gives them is slow to import or to read."""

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
    """For a function whose result depends on its text, its own code and `library` alone."""

    def decorate(translate: _Translation) -> _Translation:
        @cache
        def memo() -> _Memo:
            spec = find_spec(library)
            sources = filter(None, (translate.__code__.co_filename, spec.origin if spec else None))
            edition = [os.stat(path).st_ctime_ns for path in sources if os.path.exists(path)]
            return _Memo(homes.cache_folder() / "memos" / f"{library}.jsonl", repr(edition))

        return wraps(translate)(lambda text: memo().answer(text, translate))

    return decorate


class _Memo:
    def __init__(self, path: Path, edition: str) -> None:
        self._path = path
        self._edition = edition
        self._answers: dict[str, str] = {}
        with suppress(OSError):
            if path.stat().st_size > _MAX_BYTES:
                path.unlink()
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # cut short by a full disk
                    its_edition, text, answer = json.loads(line)
                    if its_edition == edition:
                        self._answers[text] = answer

    def answer(self, text: str, translate: _Translation) -> str:
        if text not in self._answers:
            self._answers[text] = translate(text)
            with suppress(OSError):
                files.private_folder(self._path.parent)
                with open(self._path, "a") as file:
                    print(json.dumps([self._edition, text, self._answers[text]]), file=file)
        return self._answers[text]
