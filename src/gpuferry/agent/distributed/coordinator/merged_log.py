"""Writes the tasks' output on the coordinator's machine: one log per task, and one merged."""

from __future__ import annotations

import re
import threading
import time
from contextlib import contextmanager
from typing import Iterator

from gpuferry.agent.store.attempts import Attempt
from gpuferry.core.model.state import WARNING
from gpuferry.core.model.topology import title_of
from gpuferry.core.system import files

_REST_OF_LINE_S = 1
_LONGEST_HELD_BYTES = 64 * 1024


class MergedLog:
    """Prefixes each line with its task's name, so that many tasks can share one stream."""

    def __init__(self, attempt: Attempt) -> None:
        self.marks_lines = True
        self._attempt = attempt
        self._lock = threading.Lock()
        self._streams = {"stdout": _Stream(1), "stderr": _Stream(2)}
        self._noted: set[str] = set()

    def write(self, task: str, stream: str, data: bytes) -> None:
        role, _, number = task.partition("-")
        title = title_of(role, int(number))
        if stream == "notes":
            for line in data.decode(errors="replace").splitlines():
                warning = WARNING if line.startswith(WARNING) else ""
                self.note_once(f"{warning}{title}: {line[len(warning) :]}")
            return
        with self._writing():
            with open(self._attempt.path / f"{task}.{stream}", "ab") as own:
                own.write(data)
            self._streams[stream].write(f"[{title}] ".encode() if self.marks_lines else b"", data)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._attempt.note(text)

    def flush(self, *, is_final: bool = False) -> None:
        with self._writing():
            for stream in self._streams.values():
                stream.flush(is_final)

    def mark_gap(self) -> None:
        self._attempt.mark_gap()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError:  # a full disk must not stop the training
                self.mark_gap()


class _Stream:
    """Holds back an unfinished line briefly, and then shows it, so that progress bars appear."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # By task prefix: when the text was held back, and the text.
        self._held: dict[bytes, tuple[float, bytes]] = {}
        self._mid_line: bytes | None = None  # the task prefix of the line that is half shown

    def write(self, mark: bytes, data: bytes) -> None:
        if not mark:
            files.write_all(self._descriptor, data)
            return
        since, held = self._held.pop(mark, (time.monotonic(), b""))
        lines, newline, rest = (held + data).rpartition(b"\n")
        if newline:
            self._show(mark, lines + newline)
        if len(rest) > _LONGEST_HELD_BYTES:
            self._show(mark, rest)
        elif rest:
            self._held[mark] = time.monotonic() if newline else since, rest

    def flush(self, is_final: bool) -> None:
        for mark, (since, held) in list(self._held.items()):
            if is_final or time.monotonic() - since > _REST_OF_LINE_S:
                del self._held[mark]
                self._show(mark, held)
        if is_final and self._mid_line:
            self._show(self._mid_line, b"\n")

    def _show(self, mark: bytes, text: bytes) -> None:
        line_break = b"\n" if self._mid_line else b""
        start = b"" if self._mid_line == mark else line_break + mark
        marked = re.sub(rb"(\n|\r(?!\n))(?!\Z)", lambda match: match[0] + mark, text)
        self._mid_line = None if text.endswith(b"\n") else mark
        files.write_all(self._descriptor, start + marked)
