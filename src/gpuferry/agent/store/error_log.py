"""A bounded log of unexpected errors in ferry's own processes, which have no terminal."""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent.store.root import Root
from gpuferry.core.system.this_agent import host_name

_HALF_BYTES = 32 * 1024  # the log is two files: the current one, and the one before
_HEADING = "--- "


def record(root: Root, process: str) -> None:
    """Append the exception that is being handled. This never raises."""
    with suppress(Exception):
        import traceback

        log = root.error_log
        with suppress(FileNotFoundError):
            if log.stat().st_size > _HALF_BYTES:
                log.replace(log.with_suffix(".old"))
        heading = f"{_HEADING}{time.time():.0f} {process} on {host_name()}"
        log.touch(0o600)
        with open(log, "a", encoding="utf-8", errors="replace") as file:
            # On a new line, since a full disk may have cut the last entry short.
            file.write(f"\n{heading}\n{traceback.format_exc()[-_HALF_BYTES // 4 :]}")


def recent(root: Root, within_s: float) -> list[str]:
    """Return the errors that were recorded in the last `within_s`, the oldest first."""
    text, moment = "", time.time() - within_s
    for log in (root.error_log.with_suffix(".old"), root.error_log):
        with suppress(OSError):
            text += log.read_text(encoding="utf-8", errors="replace")
    entries = (entry.partition(" ") for entry in f"\n{text}".split(f"\n{_HEADING}"))
    return [rest.strip() for at, _, rest in entries if at.isdigit() and int(at) + 1 > moment]
