"""How often to poll files for changes. Polling, unlike inotify, works on every filesystem."""

from __future__ import annotations

import math
import time
from typing import Callable

_LONGEST_S = 0.2
_PER_SILENCE = 0.03
_STEADY_S = 0.04
_BURST_POLLS = 200


class PollInterval:
    """A delay that is short just after a change, and grows while nothing changes.

    Quick polls are rate-limited. Otherwise, following a job that prints at every step would take a
    third of a core from it.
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
        self._allowed_at = max(self._allowed_at, now - _BURST_POLLS * _STEADY_S) + _STEADY_S
        by_silence_s = (now - self._last_news) * _PER_SILENCE
        return min(max(self._shortest_s, by_silence_s, self._allowed_at - now), _LONGEST_S)
