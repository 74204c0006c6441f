"""Streams a job's logs from any offset, attempt after attempt."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from typing import Callable, Sequence

from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import log_tails
from gpuferry.core.system.files import CHUNK_BYTES, again_if_stale
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import PollInterval


def stream(
    job: Job,
    channel: Channel,
    names: Sequence[str],
    attempt_number: int,
    offsets: dict[str, int],
    keep_waiting: Callable[[], bool],
    notice: Callable[[], str | None],
    pace: PollInterval,
) -> None:
    """Send each chunk of the logs as a message that says where it is from, and then its bytes."""
    attempt = job.task.attempt(attempt_number)
    while True:
        # Asked before reading, so that what was written just before the end is not missed.
        waiting = keep_waiting()
        superseded = job.task.attempt(attempt.number + 1).path.exists()
        complete = superseded or not waiting
        had_news = send_news(channel, attempt, names, offsets, complete)
        if waiting and "notes" in names and (words := notice()):
            channel.send({"attempt": attempt.number, "name": "remarks", "end": 0})
            channel.send_bytes(f"{words}\n".encode())
        if superseded:
            attempt, offsets = job.task.attempt(attempt.number + 1), {}
        elif complete:
            return
        else:
            channel.sleep(pace.delay_s(had_news))


def peek(job: Job, attempt_number: int, offsets: dict[str, int], reach: int) -> Json:
    """Return what is new in each log of the last attempt, or only its last lines if much is."""
    attempt = job.task.last_attempt()
    paths = {name: attempt.path / name for name in ("notes", "stdout", "stderr")}
    seen = offsets if attempt.number == attempt_number else {}
    return {"attempt": attempt.number, "pieces": log_tails.read(paths, seen, reach)}


def tail(attempt: Attempt, name: str, size: int) -> str:
    try:
        with open(attempt.path / name, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return log.read(size).decode(errors="replace")
    except FileNotFoundError:
        return ""


def send_news(
    channel: Channel,
    attempt: Attempt,
    names: Sequence[str],
    offsets: dict[str, int],
    all_of_it: bool,
    **marks: str,
) -> bool:
    """Send what each log has gained since `offsets[name]`, and say whether there was anything."""
    before = {name: offsets.setdefault(name, 0) for name in names}

    def send(name: str, log: int, size: int) -> None:
        if offsets[name] > size:  # the job has truncated its own log
            offsets[name] = 0
        stop = size if all_of_it else min(size, offsets[name] + 16 * CHUNK_BYTES)
        while chunk := os.pread(log, min(CHUNK_BYTES, stop - offsets[name]), offsets[name]):
            end = offsets[name] + len(chunk)
            channel.send({"attempt": attempt.number, "name": name, "end": end, **marks})
            channel.send_bytes(chunk)
            offsets[name] = end

    def send_each() -> None:
        with ExitStack() as opened:
            # The last log is measured first and sent last, so it cannot overtake the others.
            measured = []
            for name in reversed(names):
                with suppress(FileNotFoundError):
                    # Opened anew each time, because that is when NFS looks for others' writes.
                    log = os.open(attempt.path / name, os.O_RDONLY)
                    opened.callback(os.close, log)
                    measured.append((name, log, os.fstat(log).st_size))
            for name, log, size in reversed(measured):
                send(name, log, size)

    again_if_stale(send_each)
    return any(offsets[name] != before[name] for name in names)
