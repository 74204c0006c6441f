"""Streams a job's logs from any offset, attempt after attempt."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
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
    """Send what each log has gained since `offsets[name]`, and say whether there was anything.

    No log overtakes one that `names` has before it, so callers name stdout before stderr. For that,
    the logs are measured from last to first, and each is sent only up to its measured size.
    """
    sizes = {name: again_if_stale(partial(_size, attempt.path / name)) for name in reversed(names)}

    def send(name: str, size: int) -> None:
        if offsets[name] > size:  # the job has truncated its own log
            offsets[name] = 0
        stop = size if all_of_it else min(size, offsets[name] + 16 * CHUNK_BYTES)
        with suppress(FileNotFoundError), open(attempt.path / name, "rb", buffering=0) as log:
            log.seek(offsets[name])
            while chunk := log.read(min(CHUNK_BYTES, stop - offsets[name])):
                end = offsets[name] + len(chunk)
                channel.send({"attempt": attempt.number, "name": name, "end": end, **marks})
                channel.send_bytes(chunk)
                offsets[name] = end

    had_news = False
    for name in names:
        if (size := sizes[name]) is not None and size != offsets.setdefault(name, 0):
            again_if_stale(partial(send, name, size))
            had_news = True
    return had_news


def _size(path: Path) -> int | None:
    # Opened anew each time, because that is when NFS looks for another host's writes.
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as log:
        return os.fstat(log.fileno()).st_size
    return None
