"""Reads blobs and the files of data sets out of this host's store, for another machine."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Iterator, Sequence

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.data_sets import views_of
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.rpc.supply import Source, WantedFile
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name


class StoreSupplier:
    """Supplies what this host has to a pod, or by way of the client to another host."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._store = BlobStore(root)

    def source(self, digest: str) -> Source:
        return lambda offset: files.read_chunks(self._store.path(digest), offset)

    def path_of(self, digest: str) -> str:
        return self._store.path(digest)

    def read_files(self, tree_digest: str, wanted: Sequence[WantedFile]) -> Iterator[bytes]:
        views = views_of(self._root, tree.check_digest(tree_digest))
        for path, size, digest in wanted:
            places = [*(view / tree.check_path(path) for view in views), Path(self.path_of(digest))]
            yield next(_intact_copies(places, size, digest))


def _intact_copies(places: Sequence[Path], size: int, digest: str) -> Iterator[bytes]:
    for place in places:
        with suppress(OSError):
            if files.digest_of(content := b"".join(files.read_chunks(place, stop=size))) == digest:
                yield content
    raise FerryError(f"{host_name()} no longer has all of that job's data", "ferry run")
