"""Waiting for what other processes do."""

import time
from pathlib import Path


def eventually(condition, timeout_s=40):
    """Asking can take a processor from what is waited for, so a long wait asks less often."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, "the condition never came true"
        time.sleep(min(0.05 + waited_s / 8, 2))
    return result


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def parent_of(pid):
    try:
        return int(_stat(pid)[1])
    except OSError:
        return None


def command_of(pid):
    return contents(Path(f"/proc/{pid}/cmdline")).decode(errors="replace")


def contents(path):
    """A file's bytes, or none if it has gone since it was listed, as a temporary file does."""
    try:
        return path.read_bytes() if path.is_file() else b""
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _stat(pid):
    """The fields of /proc/PID/stat that follow the process's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
