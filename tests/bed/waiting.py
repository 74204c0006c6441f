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
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
