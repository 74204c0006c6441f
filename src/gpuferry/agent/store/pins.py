"""Pins, which keep `clean` from deleting the blobs, trees and jobs that a transfer is using.

A sender writes its pin and then waits for any cleaning to end. The cleaner takes its lock and then
reads the pins. Whichever comes second sees the other.
"""

from __future__ import annotations

import os
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ContextManager, Iterable, Iterator, NamedTuple

from gpuferry.agent.store.root import Root
from gpuferry.core.system import records, tempfiles
from gpuferry.core.system.errors import DISK_FULL
from gpuferry.core.system.files import names_in, private_folder
from gpuferry.core.system.locks import SILENCE_S, FileLock
from gpuferry.core.system.processes import Process

_OTHER_HOSTS_PINS_LAST_S = 2 * 24 * 3600
_CLEANING, _FOLLOWED = "cleaning", "followed"


class Pin(NamedTuple):
    trees: list[str]
    blobs: list[str]
    jobs: list[str]


def _clean_lock(root: Root) -> FileLock:
    return FileLock(root.locks / "clean")


@contextmanager
def blocking_uploads(root: Root) -> Iterator[None]:
    """Make senders wait while the block cleans."""
    with ExitStack() as held:
        try:
            held.enter_context(_clean_lock(root).holding(lambda: time.sleep(0.1)))
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            # There is no room even for the lock, and yet uploads will arrive once some is freed.
            held.enter_context(tempfiles.mark(root.path, _CLEANING))
        yield


def wait_for_cleaning(root: Root) -> None:
    while _clean_lock(root).is_held() or tempfiles.is_marked(root.path, _CLEANING, SILENCE_S):
        time.sleep(0.05)


def following(job_folder: Path) -> ContextManager[None]:
    """Keep `clean` from removing a job that ends while its logs are being sent."""
    return tempfiles.mark(job_folder, _FOLLOWED)


def is_followed(job_folder: Path) -> bool:
    return tempfiles.is_marked(job_folder, _FOLLOWED)


class Pins:
    """The pins of one connection. They last as long as its agent."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._path = root.pins / f"{os.urandom(8).hex()}.json"
        self._pin = Pin([], [], [])

    def add(
        self, *, trees: Iterable[str] = (), blobs: Iterable[str] = (), jobs: Iterable[str] = ()
    ) -> None:
        self._pin.trees.extend(trees)
        self._pin.blobs.extend(blobs)
        self._pin.jobs.extend(jobs)
        private_folder(self._root.pins)
        records.write(self._path, {"owner": Process.current(), **self._pin._asdict()})
        wait_for_cleaning(self._root)

    def release(self) -> None:
        self._pin = Pin([], [], [])
        self._path.unlink(missing_ok=True)


def live_pins(root: Root) -> list[Pin]:
    """Return every pin in force, and remove those whose owner has died."""
    pins = []
    for name in names_in(root.pins):
        path = root.pins / name
        try:
            age_s = time.time() - path.stat().st_mtime
        except FileNotFoundError:
            continue
        if record := records.read(path):
            owner = records.from_row(Process, record["owner"])
            if owner.is_alive if owner.is_here else age_s < _OTHER_HOSTS_PINS_LAST_S:
                pins.append(records.from_json(Pin, record))
                continue
        path.unlink(missing_ok=True)
    return pins
