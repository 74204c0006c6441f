"""Refuses writes into the shared environment where read-only modes have no effect, as for root."""

import errno
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the argument positions of each path that it changes and of its `dir_fd`.
_CHANGED = {
    "open": ((0, None),),
    "os.truncate": ((0, None),),
    "os.utime": ((0, 3),),
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.symlink": ((1, 2),),
    "os.link": ((1, 3),),
    "os.rename": ((0, 2), (1, 3)),
}
_enforced: "set[str]" = set()


def enforce(prefix: str) -> None:
    if prefix in _enforced or not hasattr(sys, "addaudithook"):  # a warm job calls this twice
        return
    _enforced.add(prefix)
    sealed = tuple(os.path.join(os.path.realpath(prefix), name, "") for name in ("bin", "lib"))

    def refuse_changes(event: str, arguments: "tuple[Any, ...]") -> None:
        if event not in _CHANGED or (event == "open" and not arguments[2] & _WRITING):
            return
        for place, folder in _CHANGED[event]:
            if isinstance(arguments[place], int):
                continue
            dir_fd = -1 if folder is None else arguments[folder]
            path = _resolved(arguments[place], dir_fd, follow=folder is None)
            if path.startswith(sealed) and "/__pycache__" not in path:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    sys.addaudithook(refuse_changes)


def _resolved(name: "Any", dir_fd: int, *, follow: bool) -> str:
    """Return the real path. Without `follow`, a final symlink is kept, as remove and rename do."""
    try:
        path = os.path.join(f"/proc/self/fd/{dir_fd}" if dir_fd >= 0 else "", os.fsdecode(name))
        if follow:
            return os.path.realpath(path)
        folder, last = os.path.split(path)
        return os.path.join(os.path.realpath(folder), last)
    except (OSError, ValueError):  # the audited call will report the error itself
        return ""
