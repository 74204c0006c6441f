"""The sender's half of an upload, in which the host asks for what it lacks.

The host's half is `agent/store/intake.py`. It sends these requests, and may have many outstanding:

- `blob`: one blob from an `offset`, as changes if it has a `basis`;
- `files`: small files of the data set `tree`, which are sent end to end as one pack.
"""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Protocol, Sequence

from gpuferry.core.rpc import delta
from gpuferry.core.rpc.file_stream import tap
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.errors import ContentChanged
from gpuferry.core.system.records import Json

Source = Callable[[int], Iterable[bytes]]  # a blob's bytes from an offset on
Advance = Callable[[int], None]  # a progress callback, given the size of each further piece


class WantedFile(NamedTuple):
    path: str  # in its tree
    size: int
    digest: str


class Supplier(Protocol):
    """Provides the blobs and files that a host may ask for."""

    def source(self, digest: str) -> Source:
        """Return a function that reads a blob from an offset."""

    def path_of(self, digest: str) -> str | None:
        """Return the file on this machine that holds a blob, if there is one."""

    def read_files(self, tree_digest: str, wanted: Sequence[WantedFile]) -> Iterable[bytes]:
        """Yield the content of these files of a data set, end to end."""


def send_unasked(channel: Channel, supplier: Supplier, digests: Sequence[str]) -> None:
    """Begin an upload with the blobs that the host probably lacks, which saves a round trip."""
    channel.send({"unasked": digests})
    for digest in digests:
        _send(channel, supplier.source(digest)(0), lambda _: None)


def answer(channel: Channel, supplier: Supplier, request: Json, advance: Advance) -> None:
    if "files" in request:
        wanted = [WantedFile(*row) for row in request["files"]]
        _send(channel, [b"".join(supplier.read_files(request["tree"], wanted))], advance)
    elif "blob" in request:
        if request["basis"] and (path := supplier.path_of(request["blob"])):
            _send_changes(channel, path, request, advance)
        else:
            _send(channel, supplier.source(request["blob"])(request["offset"]), advance)


def _send(channel: Channel, chunks: Iterable[bytes], advance: Advance) -> None:
    for chunk in tap(chunks, lambda sent: advance(len(sent))):
        channel.send_bytes(chunk)
    channel.send({})


def _send_changes(channel: Channel, path: str, request: Json, advance: Advance) -> None:
    start, stop, basis = request["offset"], request["size"], delta.Signature(*request["basis"])
    try:
        with open(path, "rb") as file:
            delta.send_changes(
                channel, file.fileno(), start, stop, basis, lambda piece: advance(len(piece))
            )
    except FileNotFoundError:
        raise ContentChanged(request["blob"]) from None
    channel.send({})
