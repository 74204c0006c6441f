"""A working copy made ahead, so that a project's next job only has to apply its edits."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.store import checkout
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import files, records
from gpuferry.core.system.processes import this_boot

_MIN_FILES = 100  # fewer are copied in no time
_MAX_BYTES = 100 * 10**6  # more is not worth the quota
_MAX_AGE_S = 24 * 3600  # scratch filesystems purge old files


def take(job: Job, store: BlobStore, target: Path) -> Tree:
    """Move the project's spare to `target`, and return what is in it; nothing if there is none."""
    holder = records.temporary_name(target)
    try:
        os.rename(_place(job), holder)
        record = records.read(holder / "spare.json")
        # It was never synced, so it is good only as long as the page cache is.
        if record and record["boot"] == this_boot() and time.time() - record["made"] < _MAX_AGE_S:
            content = store.tree(record["tree"])
            os.rename(holder / "copy", target)
            return content
    except OSError:
        pass
    finally:
        files.remove(holder)
    return {}


def tree_of(spare: Path) -> str | None:
    """Return the hash of the code that a spare is a copy of."""
    return records.read_cache(spare / "spare.json").get("tree")


def make_in_background(job: Job) -> None:
    if os.fork() == 0:
        try:
            os.closerange(3, 1024)  # the lease's lock, above all
            os.nice(19)
            time.sleep(0.1)  # the job's own start comes first
            _make(job)
        finally:
            os._exit(0)


def _make(job: Job) -> None:
    store = BlobStore(job.root)
    code = store.tree(job.plan.cargo.code)
    if len(code) < _MIN_FILES or tree.total_size(code) > _MAX_BYTES or _place(job).exists():
        return
    draft = files.private_folder(records.temporary_name(_place(job)))
    with suppress(OSError):
        checkout.lay_out(code, draft / "copy", checkout.copying_from(store), {})
        record = {"tree": job.plan.cargo.code, "boot": this_boot(), "made": time.time()}
        records.write(draft / "spare.json", record)
        os.rename(draft, _place(job))
    files.remove(draft)


def _place(job: Job) -> Path:
    return job.root.spares / tree.check_path(job.plan.project_key)
