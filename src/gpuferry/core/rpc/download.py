"""The messages of a download: the list of outputs, the requests, and the report on each file.

Files arrive in the order asked for. A large one is a file stream whose trailer has its `report`.
Small ones come as a `pack` message with their reports, and then their bytes end to end.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from gpuferry.core.model.tree import Tree

PACK_BYTES = 512 * 1024  # also the size of the largest file in a pack


class OutputListing(NamedTuple):
    """A job's outputs, with what a client needs to tell which of its files they may replace."""

    entries: Tree  # with the folders that lead to them; files are not hashed
    ctimes_ns: dict[str, int]
    originals: dict[str, str]  # for each file that the job changed, the hash that was sent
    cut_short: list[str]  # the files that were open when the job was killed
    is_healthy: bool  # the job has succeeded, or is in its first attempt
    is_final: bool  # the job had ended before its files were listed


class OutputRequest(NamedTuple):
    path: str
    offset: int = 0  # how much of the file the client believes it has
    prefix_digest: str = ""  # the hash of the first `offset` bytes
    basis: Sequence[Any] | None = None  # the `delta.Signature` of the client's earlier version


class OutputReport(NamedTuple):
    problem: str | None = None  # why the file was not sent
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    digest: str = ""
    is_unsettled: bool = False  # the job may be in the middle of writing the file
    is_in_pack: bool = False  # False for a large file, or one that the client already has
