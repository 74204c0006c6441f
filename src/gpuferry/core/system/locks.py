"""A lock between processes and hosts, for filesystems whose own locks cannot be trusted.

A lock is a folder of numbered files, and the highest number names the holder. To take over from a
holder that is dead or done, create the next number: `link()` lets only one contender do that.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator

from gpuferry.core.system import records
from gpuferry.core.system.files import names_in, private_folder
from gpuferry.core.system.processes import Process
from gpuferry.core.system.records import Json

HEARTBEAT_S = 5
SILENCE_S = 120  # longer than NFS caches a file's attributes

_GENERATIONS_KEPT = 200


class FileLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: Path | None = None

    def generation(self) -> int:
        """Return how many times the lock has been taken."""
        return max(map(int, names_in(self._folder)), default=0)

    def last_holder(self) -> Process | None:
        return self._holder_of(self.generation())

    def is_held(self) -> bool:
        return self._is_held_by(self.generation())

    def last_note(self) -> Json:
        """Return the note that the last holder passed to `take`."""
        return records.read(self._folder / str(self.generation())) or {}

    def take(self, **note: Any) -> bool:
        generation = self.generation()
        if self._is_held_by(generation):
            return False
        path = private_folder(self._folder) / str(generation + 1)
        if not records.create(path, {"holder": Process.current(), **note}):
            return False
        self._held = path
        # Keep the folder from growing without end. No contender can be this far behind.
        if generation > _GENERATIONS_KEPT:
            (self._folder / str(generation - _GENERATIONS_KEPT)).unlink(missing_ok=True)
        return True

    def is_ours(self) -> bool:
        return self._held is not None and self._held.name == str(self.generation())

    def release(self) -> None:
        assert self._held
        os.truncate(self._held, 0)  # needs no space, so it also works on a full disk
        self._held = None

    def revoke(self) -> None:
        """Free the lock by force. Call this once a scheduler has said that the holder is done."""
        (private_folder(self._folder) / str(self.generation() + 1)).touch(0o600)

    def last_beat(self) -> float:
        generation = self.generation()
        return (self._folder / str(generation)).stat().st_mtime if generation else 0

    def beat(self) -> None:
        """Send a heartbeat to other hosts, which cannot see whether this process is alive."""
        if self._held:
            with suppress(OSError):
                os.utime(self._held)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Send heartbeats from a thread, during work that cannot pause to send them."""
        done = threading.Event()

        def beat_until_done() -> None:
            while not done.wait(HEARTBEAT_S):
                self.beat()

        thread = threading.Thread(target=beat_until_done, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextmanager
    def holding(self, wait: Callable[[], None]) -> Iterator[None]:
        """Hold the lock for a block, calling `wait` for as long as another process holds it."""
        while not self.take():
            wait()
        try:
            with self.beating():
                yield
        finally:
            self.release()

    def _holder_of(self, generation: int) -> Process | None:
        record = records.read(self._folder / str(generation))
        return records.from_row(Process, record["holder"]) if record else None

    def _is_held_by(self, generation: int) -> bool:
        holder = self._holder_of(generation)
        if holder is None:
            return False
        if holder.is_here:
            return holder.is_alive
        return time.time() - (self._folder / str(generation)).stat().st_mtime < SILENCE_S
