"""Sleeps that a signal interrupts, and the delays between polls."""

from __future__ import annotations

import math
import os
import select
import signal
import time
from contextlib import suppress
from typing import Callable, Sequence

_LONGEST_S = 0.2
_SHARE_OF_SILENCE = 0.03  # the delay, as a share of the time since the last change
_SUSTAINED_DELAY_S = 0.04  # the least delay once a burst of quicker polls is used up
_BURST_POLLS = 200


class Wakeup:
    """A sleep that signals interrupt, with no race between checking for work and sleeping."""

    def __init__(self, *numbers: int) -> None:
        self._reader, writer = os.pipe()
        for end in (self._reader, writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Handled rather than ignored, because a job would inherit an ignored signal.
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


class PollInterval:
    """A delay between polls that is short just after a change, and grows while nothing changes.

    Polling, unlike inotify, works on every filesystem. Quick polls are rate-limited, or following a
    job that prints at every step would take a third of a core from it.
    """

    def __init__(self, shortest_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._shortest_s = shortest_s
        self._clock = clock
        self.hurry()

    def hurry(self) -> None:
        """Go back to the shortest delay, because someone is waiting for an answer."""
        self._last_news, self._allowed_at = self._clock(), -math.inf

    def delay_s(self, had_news: bool) -> float:
        """Return how long to sleep between the poll that has just ended and the next."""
        now = self._clock()
        if had_news:
            self._last_news = now
        burst_start = now - _BURST_POLLS * _SUSTAINED_DELAY_S
        self._allowed_at = max(self._allowed_at, burst_start) + _SUSTAINED_DELAY_S
        by_silence_s = (now - self._last_news) * _SHARE_OF_SILENCE
        return min(max(self._shortest_s, by_silence_s, self._allowed_at - now), _LONGEST_S)


def duration_s(name: str, usual_s: float) -> float:
    """Return a wait's length. Tests shorten it with FERRY_TEST_WAITS=NAME=SECONDS,..."""
    chosen = dict(item.partition("=")[::2] for item in os.getenv("FERRY_TEST_WAITS", "").split(","))
    return float(chosen.get(name, usual_s))
