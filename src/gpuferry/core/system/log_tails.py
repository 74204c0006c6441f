"""Reads the end of a log for display, without the frames that progress bars have drawn over."""

from __future__ import annotations

import os
from binascii import b2a_base64
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from gpuferry.core.system.records import Json

MOST_REACH = 16
_SHOWN_BYTES = 64 * 1024
_READ_BYTES = 8 * 1024 * 1024
_CURSOR_UP = b"\x1b[A"


def read(paths: Mapping[str, Path], offsets: Mapping[str, int], reach: int) -> Json:
    """Return what follows the offset in each existing log, or only the end if that is too much.

    `reach` multiplies how much is read and returned.
    """
    pieces = {}
    for name, path in paths.items():
        with suppress(FileNotFoundError), open(path, "rb") as log:
            pieces[name] = _piece(log.fileno(), offsets.get(name, 0), min(reach, MOST_REACH))
    return pieces


def _piece(log: int, offset: int, reach: int) -> Json:
    size, most = os.fstat(log).st_size, _SHOWN_BYTES * reach
    seen, length = offset if offset <= size else 0, most
    while True:
        start = max(seen, size - length)
        text = os.pread(log, size - start, start)
        end = start + len(text)
        text = b"\n".join(map(_last_frames, text.split(b"\n")))
        if start == seen or len(text) >= most or length >= _READ_BYTES * reach:
            break
        length = min(length * 8, _READ_BYTES * reach)
    if is_cut := start > seen or len(text) > most:
        text = text[-most:]
        text = text[text.find(b"\n", 0, 4096) + 1 :]
    return {
        "continues": seen > 0 and not is_cut,
        "is_cut": is_cut,
        "end": end,
        "base64": b2a_base64(text, newline=False).decode(),
    }


def _last_frames(line: bytes) -> bytes:
    """Drop a line's middle frames. Keep the last two, as the last may be short or unfinished."""
    if line.count(b"\r") < 3:
        return line
    first, *middle, previous, last = line.split(b"\r")
    return b"\r".join([first, *(frame for frame in middle if _CURSOR_UP in frame), previous, last])
