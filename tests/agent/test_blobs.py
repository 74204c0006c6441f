"""Several launches that use one blob store at the same time."""

import os
from pathlib import Path

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files


def test_a_blob_that_is_being_stored_survives_another_launchs_tidying(tmp_path, monkeypatch):
    store, digest = BlobStore(Root(tmp_path)), files.digest_of(b"weights")
    replace, other_pid = os.replace, os.getppid()

    def tidy_and_replace(source, target):
        monkeypatch.setattr(os, "getpid", lambda: other_pid)
        store.drop_partials({digest})
        replace(source, target)

    monkeypatch.setattr(os, "replace", tidy_and_replace)
    store.add(b"weights")
    assert Path(store.path(digest)).read_bytes() == b"weights"
