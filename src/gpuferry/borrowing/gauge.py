"""Measuring how much of a script's time goes to the link."""

import time

from gpuferry.jobs.reporter import Reporter
from gpuferry.runtime.services.wire import Wire

_WINDOW_S = 10
_BACKLOG_BYTES = 1024 * 1024  # with more on its way, the link's width is what the script waits for
_PROMPT_S = 0.005


class GaugedWire(Wire):
    """Recommends `ferry run`, once, if waiting takes most of the time."""

    def __init__(self, patience_s: float, round_trip_s: float, reporter: Reporter) -> None:
        super().__init__(patience_s)
        self.round_trip_s = round_trip_s
        self._reporter = reporter
        self._began = self._sent_at = self._answered_at = time.monotonic()
        self._waited_s = 0.0
        self._has_advised = False

    def receive(self, timeout_s: float = float("inf")) -> bytes | None:
        message, now = super().receive(timeout_s), time.monotonic()
        if self._answered_at <= self._sent_at < now - 0.8 * self.round_trip_s:
            self._answered_at = now  # with nothing else on its way
        return message

    def send(self, message: bytes) -> None:
        now = time.monotonic()
        if self.backlog_bytes > _BACKLOG_BYTES:
            self._waited_s += min(now - self._sent_at, 1)
        elif self._sent_at < self._answered_at > now - _PROMPT_S:
            self._waited_s += self.round_trip_s
        self._sent_at = now
        if now - self._began > _WINDOW_S:
            self._advise(min(self._waited_s / (now - self._began), 0.99))
            self._began, self._waited_s = now, 0
        super().send(message)

    def _advise(self, share: float) -> None:
        if share > 0.5 and not self._has_advised:
            self._has_advised = True
            self._reporter.warn(
                f"the script waits for the link {share:.0%} of the time; "
                "`ferry run` would be much faster"
            )
