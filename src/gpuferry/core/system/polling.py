"""How often to look at files for news. Polling, unlike inotify, works on every filesystem."""

from __future__ import annotations

import math
import time
from typing import Callable

_LONGEST_S = 0.2
_PER_SILENCE = 0.03
_STEADY_S = 0.04
_QUICK_LOOKS = 200


class PollInterval:
    """Quick just after news, and slower in silence.

    Quick looks are rationed, or following a job that prints at every step would take a third of a
    core from it.
    """

    def __init__(self, shortest_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._shortest_s = shortest_s
        self._clock = clock
        self.hurry()

    def hurry(self) -> None:
        """Someone is waiting for an answer: begin anew."""
        self._last_news, self._earned_at = self._clock(), -math.inf

    def delay_s(self, had_news: bool) -> float:
        """From the look that has just ended to the next."""
        now = self._clock()
        if had_news:
            self._last_news = now
        self._earned_at = max(self._earned_at, now - _QUICK_LOOKS * _STEADY_S) + _STEADY_S
        by_silence_s = (now - self._last_news) * _PER_SILENCE
        return min(max(self._shortest_s, by_silence_s, self._earned_at - now), _LONGEST_S)
