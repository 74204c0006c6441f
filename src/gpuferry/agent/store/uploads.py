"""The uploads in progress on a host, so that launches side by side send shared content once.

An upload announces the blobs that its client is asked for. Another that lacks the same blobs waits
for them, and takes them over if the first falls silent.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterable

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc.file_stream import FileReceiver, tap
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import Process

_SILENCE_S = 15
_HEARTBEAT_S = 1
_LONGEST_WAIT_S = 5  # after which the client hears that it waits, and asks again


class Upload:
    """The blobs that one job's client is sending. A client that reconnects takes this over."""

    def __init__(self, root: Root, job_id: str) -> None:
        self.received: set[str] = set()  # also those that have arrived only in part
        self._root = root
        self._path = root.uploads / f"{files.digest_of(job_id.encode())[:16]}.json"
        self._beat_at = 0.0

    def receive(self, channel: Channel, store: BlobStore) -> None:
        """Store the blobs that the client sends."""
        receiver = FileReceiver(channel)
        for header in receiver:
            self.received.add(header["digest"])
            store.receive(header["digest"], tap(receiver.chunks(), self._beat), header["offset"])

    def announce(self, missing: dict[str, int]) -> dict[str, int]:
        """Take on those of the missing blobs that no other upload is bringing, and return them."""
        with FileLock(self._root.locks / "uploads").holding(lambda: time.sleep(0.01)):
            others = self.expected_from_others()
            own = {digest: size for digest, size in missing.items() if digest not in others}
            earlier = records.read_cache(self._path).get("blobs", {})
            BlobStore(self._root).drop_partials(earlier.keys() - missing.keys())  # edited since
            files.private_folder(self._root.uploads)
            records.write(self._path, {"owner": Process.current(), "blobs": own})
        return own

    def expected_from_others(self) -> dict[str, int]:
        """Return the blobs that other uploads have announced, with their sizes where known."""
        return {
            digest: size
            for blobs in self._other_uploads().values()
            for digest, size in blobs.items()
        }

    def wait_for_others(self, channel: Channel, wanted: Iterable[str]) -> None:
        """Wait for a while, or until an upload that is bringing one of the blobs has ended."""
        uploads = self._other_uploads().items()
        awaited = [path for path, blobs in uploads if not blobs.keys().isdisjoint(wanted)]
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while awaited and all(map(_is_recent, awaited)) and time.monotonic() < deadline:
            channel.sleep(0.05)

    def end(self) -> None:
        """Withdraw the announcement, once its blobs have come or will not."""
        self._path.unlink(missing_ok=True)

    def _other_uploads(self) -> dict[Path, dict[str, int]]:
        found = {}
        for path in (self._root.uploads / name for name in files.names_in(self._root.uploads)):
            if path != self._path and _is_recent(path) and (record := records.read_cache(path)):
                owner = records.from_row(Process, record["owner"])
                if owner.is_alive or not owner.is_here:
                    found[path] = record["blobs"]
        return found

    def _beat(self, _chunk: bytes) -> None:
        if time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _HEARTBEAT_S
            with suppress(FileNotFoundError):
                os.utime(self._path)


def drop_leftovers(root: Root, store: BlobStore) -> None:
    """Remove the parts of blobs that have come another way, or that nobody resumed for a day."""
    for folder in (root.partial, root.uploads):
        for name in files.names_in(folder):
            if not _is_recent(folder / name, tempfiles.DAY_S):
                (folder / name).unlink(missing_ok=True)
    store.drop_partials(set(filter(store.has, store.partial_sizes())))


def _is_recent(path: Path, within_s: float = _SILENCE_S) -> bool:
    try:
        return time.time() - path.stat().st_mtime < within_s
    except FileNotFoundError:
        return False
