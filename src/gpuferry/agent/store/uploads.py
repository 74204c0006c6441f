"""Lets concurrent launches send the content that they share only once.

Each upload announces the content that it asks its client for. Another upload that needs the same
content waits, and takes over if the first falls silent.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, records
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import Process

_SILENCE_S = 15
_HEARTBEAT_S = 1


class Announcement:
    """A record of what one job's client is sending, by hash and size. It outlasts a reconnect."""

    def __init__(self, root: Root, job_id: str) -> None:
        self._root = root
        self._path = root.uploads / f"{files.digest_of(job_id.encode())[:16]}.json"
        self._beat_at = 0.0

    def take_on(self, missing: dict[str, int]) -> dict[str, int]:
        """Announce whatever of `missing` no other upload is bringing, and return that."""
        with FileLock(self._root.locks / "uploads").holding(lambda: time.sleep(0.01)):
            others = self.expected_from_others()
            own = {digest: size for digest, size in missing.items() if digest not in others}
            earlier = records.read_cache(self._path).get("blobs", {})
            # Drop the partial blobs of files that have been edited since the last announcement.
            BlobStore(self._root).drop_partials(earlier.keys() - missing.keys())
            files.private_folder(self._root.uploads)
            records.write(self._path, {"owner": Process.current(), "blobs": own})
        return own

    def beat(self, _: object = None) -> None:
        """Show that the upload is making progress."""
        if time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _HEARTBEAT_S
            with suppress(FileNotFoundError):
                os.utime(self._path)

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)

    def expected_from_others(self) -> dict[str, int]:
        """Return what other uploads have announced, with sizes where known."""
        return {
            digest: size
            for blobs in self._other_uploads().values()
            for digest, size in blobs.items()
        }

    def wait_for_others(self, wanted: Iterable[str], sleep: Callable[[float], None]) -> None:
        """Wait for a while, or until an upload that is bringing some of `wanted` has ended."""
        uploads = self._other_uploads().items()
        awaited = [path for path, blobs in uploads if not blobs.keys().isdisjoint(wanted)]
        deadline = time.monotonic() + _SILENCE_S / 3
        while awaited and all(map(is_recent, awaited)) and time.monotonic() < deadline:
            sleep(0.05)

    def _other_uploads(self) -> dict[Path, dict[str, int]]:
        found = {}
        for path in (self._root.uploads / name for name in files.names_in(self._root.uploads)):
            if path != self._path and is_recent(path) and (record := records.read_cache(path)):
                owner = records.from_row(Process, record["owner"])
                if owner.is_alive or not owner.is_here:
                    found[path] = record["blobs"]
        return found


def is_recent(path: Path, within_s: float = _SILENCE_S) -> bool:
    try:
        return time.time() - path.stat().st_mtime < within_s
    except FileNotFoundError:
        return False
