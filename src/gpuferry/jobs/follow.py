"""Follows a job's logs to its end, across any number of lost connections."""

import codecs
import math
import re
from collections.abc import Mapping
from typing import BinaryIO, Protocol, TextIO

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import WARNING
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.link.link import PATIENCE_S


class Sink(Protocol):
    def write(self, data: memoryview, /) -> int | None: ...
    def flush(self) -> None: ...
    def isatty(self) -> bool: ...


class PrefixedSink:
    """Writes to a stream with a prefix before each line."""

    def __init__(self, stream: Sink, mark: bytes) -> None:
        self._stream = stream
        self._mark = mark
        self._is_mid_line = False
        self.flush, self.isatty = stream.flush, stream.isatty

    def write(self, data: memoryview, /) -> int:
        for line in re.findall(rb"[^\n]*\n|[^\n]+", data):
            write_all(self._stream, line if self._is_mid_line else self._mark + line)
            self._is_mid_line = not line.endswith(b"\n")
        return len(data)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write(memoryview(b"\n"))


class TextSink:
    """Writes to a stream that takes only text, as a notebook's does, and keeps a copy."""

    def __init__(self, stream: TextIO, copy: BinaryIO) -> None:
        self._stream = stream
        self._copy = copy
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.flush, self.isatty = stream.flush, stream.isatty

    def write(self, data: memoryview, /) -> int:
        self._stream.write(self._decoder.decode(data))
        return self._copy.write(data)


class Follower:
    """Streams one job's logs. It counts what it has passed on, so no byte is lost or repeated."""

    def __init__(
        self, agent: AgentClient, job_id: str, sinks: Mapping[str, Sink], reporter: Reporter | None
    ) -> None:
        """Send each log to its stream in `sinks`, and the supervisor's notes to `reporter`."""
        self._agent = agent
        self._job_id = job_id
        self._sinks = sinks
        self._reporter = reporter
        self._half_note = b""
        self.ended_mid_line = False
        self._place: tuple[int, dict[str, int]] = (1, {})  # the attempt, and the offsets in it
        self.note_count = 0  # lines of the supervisor's notes read so far, over all attempts
        self.notes_to_skip = 0  # lines that another follower has already reported

    def run(self, *, until_the_end: bool, is_patient: bool = False) -> JobReport:
        """Stream the logs, and return the host's report as of the last byte."""
        patience_s = math.inf if until_the_end or is_patient else PATIENCE_S
        return self._agent.link.persist(lambda: self._stream(until_the_end), patience_s)

    def _stream(self, follow: bool) -> JobReport:
        names = [*(["notes"] if self._reporter else []), *self._sinks]
        attempt, offsets = self._place
        with self._agent.open_logs(self._job_id, names, attempt, offsets, follow=follow) as call:
            items = iter(call)
            for origin in items:
                data = next(items, None)
                if not isinstance(origin, dict) or not isinstance(data, bytes):
                    raise FerryError(f"{self._agent.name} garbled the log")
                if origin["attempt"] != attempt:
                    attempt, offsets = origin["attempt"], {}
                    self._place = (attempt, offsets)
                self._pass_on(origin["name"], data)
                offsets[origin["name"]] = origin["end"]
            return JobReport.from_json(call.result())

    def _pass_on(self, name: str, data: bytes) -> None:
        if sink := self._sinks.get(name):
            write_all(sink, data)
            sink.flush()
            if name == "stderr" or sink.isatty():
                self.ended_mid_line = not data.endswith(b"\n")
        elif self._reporter:
            *lines, self._half_note = (self._half_note + data).split(b"\n")
            for line in lines:
                self.note_count += name == "notes"
                if name != "notes" or self.note_count > self.notes_to_skip:
                    self._end_line_at_terminal()
                    report_note(line, self._reporter)

    def _end_line_at_terminal(self) -> None:
        """Keep a note off the line of the job's prompt or progress bar."""
        if self.ended_mid_line and (stderr := self._sinks.get("stderr")) and stderr.isatty():
            write_all(stderr, b"\n")
            stderr.flush()
            self.ended_mid_line = False


def await_end(agent: AgentClient, job: KnownJob, reporter: Reporter | None) -> KnownJob:
    """Return the job once it has ended. `reporter` gets its notes meanwhile."""
    return index.update(job, Follower(agent, job.id, {}, reporter).run(until_the_end=True))


def report_note(line: bytes, reporter: Reporter) -> None:
    """Pass on a line of the supervisor's notes, as a warning if it is marked as one."""
    note = line.decode(errors="replace")
    tell = reporter.warn if note.startswith(WARNING) else reporter.say
    tell(note.removeprefix(WARNING))


def write_all(sink: Sink, data: bytes) -> None:
    view = memoryview(data)
    while view:  # with PYTHONUNBUFFERED the sink is raw, and may take only a part
        view = view[sink.write(view) or 0 :]
