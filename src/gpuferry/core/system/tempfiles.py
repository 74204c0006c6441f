"""Temporary files named after their process, so that those of a killed process can be found."""

from __future__ import annotations

import os
import re
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from gpuferry.core.system.processes import Process

DAY_S = 24 * 3600

_NAME = re.compile(r".*\.(?:([0-9a-f]{8})-([0-9]{1,9})-)?[0-9a-f]{12}\.tmp", re.DOTALL)


def name_for(path: Path) -> Path:
    owner = f"{_process_space()}-{os.getpid()}"
    return path.with_name(f".{path.name[:48]}.{owner}-{os.urandom(6).hex()}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds and is deleted if not."""
    temporary = name_for(path)
    try:
        yield temporary
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def is_temporary(name: str) -> bool:
    return name.endswith(".tmp") and bool(_NAME.fullmatch(name))


def is_abandoned(path: Path, silence_s: float = DAY_S) -> bool:
    """Say whether the file's process has died.

    A process on another machine counts as dead once the file is unchanged for `silence_s`.
    """
    match = _NAME.fullmatch(path.name)
    assert match
    try:
        if match[1] == _process_space():
            if not _is_running(int(match[2])):
                return True
            silence_s = max(silence_s, DAY_S)  # by then the pid may have been reused
        return time.time() - path.lstat().st_mtime > silence_s
    except FileNotFoundError:
        return True


def abandoned_in(folder: Path, depth: int = 1) -> Iterator[Path]:
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if is_temporary(entry.name):
                yield from filter(is_abandoned, [Path(entry.path)])
            elif depth > 1 and entry.is_dir(follow_symlinks=False):
                yield from abandoned_in(Path(entry.path), depth - 1)


@contextmanager
def mark(folder: Path, what: str) -> Iterator[None]:
    """Keep a marker file for a block, or until this process dies. It works on a full disk."""
    path = name_for(folder / what)
    with suppress(OSError):
        path.touch(0o600)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def is_marked(folder: Path, what: str, silence_s: float = DAY_S) -> bool:
    with suppress(FileNotFoundError):
        marks = (n for n in os.listdir(folder) if n.startswith(f".{what}.") and is_temporary(n))
        return not all(is_abandoned(folder / name, silence_s) for name in marks)
    return False


def _is_running(pid: int) -> bool:
    if os.path.exists("/proc/self/stat"):
        return Process.find(pid) is not None
    with suppress(ProcessLookupError, PermissionError):  # a client on macOS
        os.kill(pid, 0)
        return True
    return False


def _process_space() -> str:
    """Identify the machine and pid namespace. A hostname alone may be shared by containers."""
    space = os.uname().nodename
    with suppress(OSError):
        space += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(space)):08x}"
