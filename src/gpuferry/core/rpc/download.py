"""What a client asks for in a download of outputs, and what the host says of each file.

Files arrive in the order asked for. A large one is a file stream whose trailer has its `report`.
Small ones come as a `pack` message with their reports, and then their bytes end to end.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

PACK_BYTES = 512 * 1024  # also the size of the largest file in a pack


class OutputRequest(NamedTuple):
    path: str
    offset: int = 0  # how much of the file the client believes it has
    prefix_digest: str = ""  # of that part
    basis: Sequence[Any] | None = None  # the `delta.Signature` of its earlier version


class OutputReport(NamedTuple):
    problem: str | None = None  # why the file was not sent
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    digest: str = ""
    is_unsettled: bool = False  # the job may be in the middle of writing it
    is_in_pack: bool = False  # else it is large, or the client has it already
