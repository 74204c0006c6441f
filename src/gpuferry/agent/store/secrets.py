"""A job's secrets on the host: one private file in its folder, deleted when the job ends."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from gpuferry.core.model.plan import NOTIFY_URL
from gpuferry.core.system import records

_SHORTEST_REDACTED = 4  # shorter values would blank out ordinary words and numbers


class Secrets:
    """The job's secret variables, and the address of `--notify`, which no task is given."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "secrets.json"
        self._in_memory: Mapping[str, str] = {}

    def save(self, values: Mapping[str, str]) -> None:
        records.write(self._path, {"values": values})

    def keep_in_memory(self, values: Mapping[str, str]) -> None:
        """Use these values without saving them, as on Kubernetes, whose volume holds no secret."""
        self._in_memory = values

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self._values().items() if name != NOTIFY_URL}

    def notify_url(self) -> str | None:
        return self._values().get(NOTIFY_URL)

    def redact(self, text: str) -> str:
        for value in sorted(self._values().values(), key=len, reverse=True):
            if len(value) >= _SHORTEST_REDACTED:
                text = text.replace(value, "***")
        return text

    def _values(self) -> Mapping[str, str]:
        record = records.read(self._path)
        return record["values"] if record else self._in_memory
