"""Notes where a job's Python writes outside its sandbox, since those files are not outputs."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_PLACE_OF_PATH = {"open": 0, "os.mkdir": 0, "os.rename": 1}  # among an audit event's arguments
_MOST_FOLDERS, _MOST_IN_A_FOLDER = 100, 5


def watch(attempt_folder: str) -> None:
    if not hasattr(sys, "addaudithook"):  # before Python 3.8
        return
    sandbox = os.path.realpath(os.path.join(attempt_folder, "..", "..", "work")) + "/"
    notes = os.path.join(attempt_folder, "elsewhere")
    counts: "dict[str, int]" = {}

    def note(path: str) -> None:
        folder = os.path.dirname(path)
        if path.startswith((sandbox, attempt_folder, "/dev/")) or "/__pycache__" in path:
            return
        if len(counts) < _MOST_FOLDERS and counts.get(folder, 0) < _MOST_IN_A_FOLDER:
            counts[folder] = counts.get(folder, 0) + 1
            with open(notes, "ab", buffering=0) as file:
                file.write(os.fsencode(path) + b"\0")

    def on_event(event: str, arguments: "Any") -> None:
        if event in _PLACE_OF_PATH:
            try:
                if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    note(os.path.abspath(os.fsdecode(arguments[_PLACE_OF_PATH[event]])))
            except Exception:  # a descriptor in place of a path, or a full disk
                pass

    sys.addaudithook(on_event)
