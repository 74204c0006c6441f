"""Sleeping until a signal comes, without a race between checking and sleeping."""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from typing import Sequence


class Wakeup:
    def __init__(self, *numbers: int) -> None:
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Handled rather than ignored, because a job would inherit the ignoring.
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def sleep(
        self, seconds: float, readable: Sequence[int] = (), writable: Sequence[int] = ()
    ) -> list[int]:
        """Sleep until a signal comes or a descriptor is ready. Return the readable descriptors."""
        ready = select.select([self._reader, *readable], writable, [], seconds)[0]
        with suppress(BlockingIOError):
            os.read(self._reader, 4096)
        return ready

    def is_signalled_within(self, seconds: float) -> bool:
        return self._reader in self.sleep(seconds)
