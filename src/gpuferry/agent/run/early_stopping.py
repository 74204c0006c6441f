"""Stops a trial that has fallen behind the others of its sweep.

Each trial's supervisor publishes its `Standing` in the sweep's folder, and compares it with the
others'. So it needs no coordinator, and works wherever the trials share that folder.
"""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent.store import metrics
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.metric import Metric, Standing
from gpuferry.core.model.state import STOPPED_EARLY, Outcome, State
from gpuferry.core.system import files, records

# Each look is followed by a pause this many times as long, so it takes little from the training.
_RESTS_PER_LOOK = 50


class EarlyStopper:
    """Publishes one trial's standing, and says when the trial has fallen behind."""

    def __init__(self, trial: Job, sweep: Job) -> None:
        self._trial = trial
        self._metric = Metric.parse(sweep.plan.trial_table.metric or "")
        self._folder = sweep.path / "standings"
        self._standing = Standing(0, [])
        self._logs: list[str] = []
        self._listing_at = self._reading_at = 0.0

    def poll(self) -> Outcome | None:
        """Look at the logs if that is due. Return an outcome if the trial is to stop."""
        if (began := time.monotonic()) < self._reading_at:
            return None
        try:
            self._publish(lists_anew=began >= self._listing_at)
            is_behind = self._standing.has_fallen_behind(self._others())
        except OSError:
            is_behind = False
        self._reading_at = began + (time.monotonic() - began) * _RESTS_PER_LOOK
        if not is_behind:
            return None
        metric, length = self._metric.name, self._standing.length
        return Outcome(
            State.CANCELLED, None, f"{STOPPED_EARLY}: its {metric} was behind after {length} values"
        )

    def conclude(self, outcome: Outcome) -> None:
        """Publish the last standing, or remove a failed trial's, which could stop all others."""
        with suppress(OSError):
            if outcome.state == State.FAILED:
                (self._folder / f"{self._trial.number}.json").unlink()
            else:
                self._publish(lists_anew=True)

    def _publish(self, *, lists_anew: bool) -> None:
        if lists_anew:
            began = time.monotonic()
            self._logs = metrics.logs_of(self._trial)
            self._listing_at = began + (time.monotonic() - began) * _RESTS_PER_LOOK
        series = self._metric.find(metrics.longest_series(self._trial, self._logs)) or ()
        if (standing := Standing.of(series, self._metric)) != self._standing:
            with suppress(OSError):
                path = files.private_folder(self._folder) / f"{self._trial.number}.json"
                records.write(path, standing._asdict())
                self._standing = standing

    def _others(self) -> list[Standing]:
        names = set(files.names_in(self._folder)) - {f"{self._trial.number}.json"}
        found = (records.read(self._folder / name) for name in names if self._standing.costs)
        return [records.from_json(Standing, record) for record in found if record]
