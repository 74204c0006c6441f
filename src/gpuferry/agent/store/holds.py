"""The files that keep a waiting job from starting while it moves to another host."""

from __future__ import annotations

from pathlib import Path

from gpuferry.core.system import files


class Holds:
    """Records each move by the id that the job is to have on the other host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def place(self, successor: str) -> None:
        """Keep the job from starting until `release`, whatever becomes of this process."""
        (self._folder / f"hold-{successor}").touch(0o600)
        files.sync(self._folder)

    def release(self, successor: str) -> None:
        """End a hold, by a file of its own, so that a `place` that arrives late is undone too."""
        (self._folder / f"release-{successor}").touch(0o600)

    def active(self) -> list[str]:
        """Return the successors whose holds have not been released."""
        names = files.names_in(self._folder)
        placed = (name.partition("-")[2] for name in names if name.startswith("hold-"))
        return [successor for successor in placed if f"release-{successor}" not in names]
