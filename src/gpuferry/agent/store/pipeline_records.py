"""The files in a job's folder that tie it to the other steps of a pipeline."""

from __future__ import annotations

from pathlib import Path

from gpuferry.core.system import records


class PipelineRecords:
    """Records whether a step may start, and whether a later one waits for it."""

    def __init__(self, folder: Path) -> None:
        self.turn_file = folder / "turn.json"
        self._called_off = folder / "called-off.json"
        self._awaited = folder / "awaited"

    def record_turn(self, inherited: str | None) -> None:
        """Record that all earlier steps have succeeded, with the tree that this one inherits."""
        records.create(self.turn_file, {"inherited": inherited})

    def has_had_its_turn(self) -> bool:
        return self.turn_file.exists()

    def inherited(self) -> str | None:
        record = records.read(self.turn_file)
        return record["inherited"] if record else None

    def call_off(self, reason: str) -> None:
        """Record that the step can never start."""
        records.create(self._called_off, {"reason": reason})

    def why_called_off(self) -> str | None:
        record = records.read(self._called_off)
        return record["reason"] if record else None

    def mark_awaited(self) -> None:
        """Record that a later step waits for this job, which then must not move to another host."""
        self._awaited.touch(0o600)

    def is_awaited(self) -> bool:
        return self._awaited.exists()
