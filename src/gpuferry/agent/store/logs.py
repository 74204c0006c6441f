"""Streaming a job's logs from any offset, attempt after attempt."""

from __future__ import annotations

import os
from binascii import b2a_base64
from contextlib import suppress
from typing import Callable, Sequence

from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.files import CHUNK_BYTES, again_if_stale
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import PollInterval

_PEEK_BYTES = 64 * 1024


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
        news = [send_news(channel, attempt, name, offsets, complete) for name in names]
        if waiting and "notes" in names and (words := notice()):
            channel.send({"attempt": attempt.number, "name": "remarks", "end": 0})
            channel.send_bytes(f"{words}\n".encode())
        if superseded:
            attempt, offsets = job.task.attempt(attempt.number + 1), {}
        elif complete:
            return
        else:
            channel.sleep(pace.delay_s(any(news)))


def peek(job: Job, attempt_number: int, offsets: dict[str, int]) -> Json:
    """Return what is new in each log of the last attempt, or only its last lines if much is."""
    attempt, pieces = job.task.last_attempt(), {}
    for name in ("notes", "stdout", "stderr"):
        with suppress(FileNotFoundError), open(attempt.path / name, "rb") as log:
            size, seen = os.fstat(log.fileno()).st_size, offsets.get(name, 0)
            seen = seen if attempt.number == attempt_number and seen <= size else 0
            start = max(seen, size - _PEEK_BYTES)
            data = os.pread(log.fileno(), size - start, start)
            if start > seen:
                cut = data.find(b"\n", 0, 4096) + 1
                start, data = start + cut, data[cut:]
            text = b2a_base64(data, newline=False).decode()
            pieces[name] = {"start": start, "end": start + len(data), "base64": text}
    return {"attempt": attempt.number, "pieces": pieces}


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
    name: str,
    offsets: dict[str, int],
    all_of_it: bool,
    **marks: str,
) -> bool:
    """Send what a log has gained since `offsets[name]`, and say whether there was anything."""
    first = offsets.get(name, 0)

    def send() -> None:
        # Opened anew each time, because that is when NFS looks for another host's writes.
        with open(attempt.path / name, "rb", buffering=0) as log:
            size = os.fstat(log.fileno()).st_size
            if offsets.setdefault(name, 0) > size:  # the job has truncated its own log
                offsets[name] = 0
            stop = size if all_of_it else min(size, offsets[name] + 16 * CHUNK_BYTES)
            while offsets[name] < stop:
                if not (chunk := os.pread(log.fileno(), CHUNK_BYTES, offsets[name])):
                    return
                end = offsets[name] + len(chunk)
                channel.send({"attempt": attempt.number, "name": name, "end": end, **marks})
                channel.send_bytes(chunk)
                offsets[name] = end

    with suppress(FileNotFoundError):
        again_if_stale(send)
    return offsets.get(name, 0) != first
