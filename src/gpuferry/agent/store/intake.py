"""The host's half of an upload: it finds what it lacks, asks for that, and stores it.

The sender's half, with the requests, is `core/rpc/supply.py`. Two more messages need no answer:
`coming` gives the bytes that will be asked for, and `is_waiting` says that this upload waits for
another launch's.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Callable, Dict, Iterable, Iterator, Mapping, Sequence

from gpuferry.agent.store import data_sets
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.data_sets import ViewBuilder
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.uploads import Announcement, is_recent
from gpuferry.core.model import tree
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.tree import Entry
from gpuferry.core.rpc import delta
from gpuferry.core.rpc.file_stream import FileReceiver, tap
from gpuferry.core.rpc.protocol import WINDOW_BYTES, Channel
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.core.system.this_agent import host_name

_PACK_BYTES = 1024 * 1024
_PACK_NAME_BYTES = 32 * 1024
# Requests that await an answer have to fit the channel's window, or both ends would wait to send.
# JSON takes up to six bytes for a letter.
_PACKS_AHEAD = WINDOW_BYTES * 3 // 4 // (6 * _PACK_NAME_BYTES)
_BLOBS_AHEAD = 4096
_SIGNATURE_WEIGHT = 256  # a request with a delta signature counts as this many blobs
_BLOBS_A_ROUND = 20_000  # a project's blobs per round, which bounds the memory used
_MOST_ASKS = 4  # for one blob

CheckSpace = Callable[[Dict[str, int]], None]  # raises unless there is room for these sizes


class Intake:
    """Receives one upload, on one channel."""

    def __init__(self, root: Root, channel: Channel, job_id: str) -> None:
        self.received: set[str] = set()  # blobs and data sets, also those that came in part
        self._root = root
        self._store = BlobStore(root)
        self._channel = channel
        self._receiver = FileReceiver(channel)
        self._announcement = Announcement(root, job_id)
        self._builders: dict[str, ViewBuilder] = {}
        self._asks: Counter[str] = Counter()

    def receive_unasked(self) -> None:
        for digest in self._receiver.next_message()["unasked"]:
            self._receive_blob(digest, 0, None)

    def fetch_for(
        self, plan: Plan, check_space: CheckSpace, pin: Callable[[Sequence[str]], None]
    ) -> None:
        """Get the files that the job's trees list. The trees themselves must be here already.

        `pin` is given the earlier trees whose files are about to be used again.
        """
        inputs = plan.cargo
        origins = {inputs.code: plan.project_key}
        origins.update({digest: f"{plan.project_key}/{p}" for p, digest in inputs.data.items()})

        @lru_cache(maxsize=None)
        def earlier(digest: str) -> list[str]:
            if trees := self._earlier_trees(origins[digest], digest):
                pin(trees)
            return trees

        unmade = [d for d in inputs.data.values() if not data_sets.checked_view(self._root, d)]
        in_blobs = [digest for digest in inputs.needed_trees if digest not in inputs.data.values()]

        def missing_blobs() -> dict[str, int]:
            large = self._store.missing(unmade, delta.LARGE_BYTES)
            return {**dict(islice(self._store.missing(in_blobs), _BLOBS_A_ROUND)), **dict(large)}

        self._builders = {_view_key(d): ViewBuilder(self._root, d, earlier(d)) for d in unmade}
        views = {key: builder.bytes_to_come() for key, builder in self._builders.items()}
        bases: dict[str, str] = {}
        missing = missing_blobs()
        if large := {digest for digest, size in missing.items() if size >= delta.LARGE_BYTES}:
            changed = [*unmade, *{inputs.code}.intersection(in_blobs)]
            bases = _earlier_versions(self._store, large, {d: earlier(d) for d in changed})
        while missing:
            self._bring_blobs(self._claim_or_wait(missing, views, check_space), bases)
            missing = missing_blobs()
            bases = {digest: basis for digest, basis in bases.items() if not self._asks[digest]}
        while views:
            for key in self._claim_or_wait(views, {}, check_space):
                self._bring_view(self._builders[key], views[key])
            views = {key: size for key, size in views.items() if not self._builders[key].is_made()}
        self._conclude()

    def fetch_blobs(self, digests: Sequence[str], *, withdraws: bool = True) -> None:
        """Get these blobs, whose sizes are unknown. For a tree, do not get the files it lists."""
        while missing := {digest: 0 for digest in digests if not self._store.has(digest)}:
            self._bring_blobs(self._claim_or_wait(missing, {}, None), {})
        if withdraws:
            self._conclude()

    def give_up(self, *, frees_room: bool) -> None:
        """Let other uploads take over. With `frees_room`, remove the unfinished data sets."""
        self._announcement.withdraw()
        for builder in self._builders.values() if frees_room else ():
            builder.discard()

    def _conclude(self) -> None:
        self._announcement.withdraw()
        if self.received or self._builders:
            _drop_leftovers(self._root, self._store)

    def _claim_or_wait(
        self, now: dict[str, int], later: dict[str, int], check_space: CheckSpace | None
    ) -> dict[str, int]:
        """Announce all that is wanted. Return the part of `now` that no other upload brings.

        If other uploads bring all of `now`, wait a while for them before returning.
        """
        own = self._announcement.take_on({**now, **later})
        if check_space:
            others = self._announcement.expected_from_others()
            check_space({**{d: n for d, n in others.items() if not self._store.has(d)}, **own})
        if not (part := {digest: size for digest, size in own.items() if digest in now}):
            self._channel.send({"is_waiting": True})
            self._announcement.wait_for_others(now, self._channel.sleep)
        self._asks.update(part.keys())
        if any(self._asks[digest] > _MOST_ASKS for digest in part):
            raise FerryError(f"the upload to {host_name()} makes no headway", "again later")
        return part

    def _bring_blobs(self, sizes: dict[str, int], bases: Mapping[str, str]) -> None:
        begun = self._store.partial_sizes()
        offsets = {digest: begun.get(digest, 0) for digest in sizes}
        coming = sum(max(size - offsets[digest], 0) for digest, size in sizes.items())
        is_delta = bool(sizes) and sizes.keys() <= bases.keys()
        self._channel.send({"coming": coming, "had": sum(offsets.values()), "is_delta": is_delta})
        asked: deque[tuple[str, str | None]] = deque()
        weight = 0
        for digest, size in sizes.items():
            basis = self._store.path(bases[digest]) if digest in bases else None
            signature = delta.signature_of(basis) if basis else None
            request = {"blob": digest, "size": size, "offset": offsets[digest], "basis": signature}
            self._channel.send(request)
            asked.append((digest, basis))
            weight += _SIGNATURE_WEIGHT if basis else 1
            while weight > _BLOBS_AHEAD:
                digest, basis = asked.popleft()
                self._receive_blob(digest, offsets[digest], basis)
                weight -= _SIGNATURE_WEIGHT if basis else 1
        for digest, basis in asked:
            self._receive_blob(digest, offsets[digest], basis)

    def _receive_blob(self, digest: str, offset: int, basis: str | None) -> None:
        self.received.add(digest)
        chunks = tap(self._receiver.chunks(basis), self._announcement.beat)
        try:
            self._store.receive(digest, chunks, offset)
        except ContentChanged:
            if not basis:
                raise
            # A delta's checksum may have matched by chance. The blob is asked for again, whole.
            _skip(chunks)
        except FileNotFoundError:
            # Another host deleted the partial file as a leftover, going by its mount's cache.
            # Skip the rest: the blob is asked for again, unless that host has stored it.
            _skip(chunks)

    def _bring_view(self, builder: ViewBuilder, size: int) -> None:
        if builder.is_made():
            return
        self.received.add(builder.digest)
        had = builder.resume()
        self._channel.send({"coming": size, "had": had, "is_delta": False})
        asked: deque[list[tuple[str, Entry]]] = deque()
        try:
            for pack in _packs(builder.place_what_is_here(self._announcement.beat)):
                rows = [(path, entry.size, entry.content) for path, entry in pack]
                self._channel.send({"tree": builder.digest, "files": rows})
                asked.append(pack)
                if len(asked) >= _PACKS_AHEAD:
                    self._receive_pack(builder, asked.popleft())
            while asked:
                self._receive_pack(builder, asked.popleft())
            builder.finish(
                lambda other: _view_key(other) in self._announcement.expected_from_others()
            )
        except FileNotFoundError:  # another upload has taken over, while this one was silent
            for _ in asked:
                _skip(self._receiver.chunks())

    def _receive_pack(self, builder: ViewBuilder, pack: Sequence[tuple[str, Entry]]) -> None:
        content = memoryview(b"".join(tap(self._receiver.chunks(), self._announcement.beat)))
        start = 0
        for path, entry in pack:
            piece = content[start : start + entry.size]
            if files.digest_of(piece) != entry.content:
                raise ContentChanged(entry.content)
            builder.write(path, entry, piece)
            start += entry.size

    def _earlier_trees(self, origin: str, digest: str) -> list[str]:
        """Return the last trees that came from this place in a project, and record this one."""
        path = self._root.origins / f"{files.digest_of(os.fsencode(origin))[:24]}.json"
        earlier = [other for other in records.read_cache(path).get("trees", ()) if other != digest]
        with suppress(OSError):
            files.private_folder(path.parent)
            records.write(path, {"trees": [digest, *earlier[:1]]})
        # Else use the latest data set: a copied or renamed project probably has similar data.
        return earlier or data_sets.latest_other_than(self._root, digest)


def _skip(chunks: Iterable[bytes]) -> None:
    deque(chunks, maxlen=0)


def _view_key(digest: str) -> str:
    """Return the name under which a data set's small files are announced."""
    return files.digest_of(f"view of {digest}".encode())


def _packs(wanted: Iterable[tuple[str, Entry]]) -> Iterator[list[tuple[str, Entry]]]:
    pack: list[tuple[str, Entry]] = []
    size = name_bytes = 0
    for path, entry in wanted:
        pack.append((path, entry))
        size, name_bytes = size + entry.size, name_bytes + len(path) + len(entry.content)
        if size >= _PACK_BYTES or name_bytes >= _PACK_NAME_BYTES:
            yield pack
            pack, size, name_bytes = [], 0, 0
    if pack:
        yield pack


def _earlier_versions(
    store: BlobStore, wanted: set[str], earlier: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Map each wanted blob to the large blob that an earlier tree had at its path, if stored."""
    bases: dict[str, str] = {}
    for digest, others in earlier.items():
        cursors = [tree.Cursor(store.entries_if_intact(other)) for other in others]
        for path, entry in store.entries(digest):
            for cursor in cursors if entry.content in wanted else ():
                old = cursor.find(path)
                if old and old.size >= delta.LARGE_BYTES and store.has(old.content, old.size):
                    bases.setdefault(entry.content, old.content)
    return bases


def _drop_leftovers(root: Root, store: BlobStore) -> None:
    """Remove partial blobs that are now stored whole, and uploads left idle for a day."""
    for folder in (root.partial, root.uploads):
        for name in files.names_in(folder):
            if not is_recent(folder / name, tempfiles.DAY_S):
                (folder / name).unlink(missing_ok=True)
    store.drop_partials(set(filter(store.has, store.partial_sizes())))
