"""Finding what `clean` can remove: what no job uses, and what killed processes left behind."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Collection, Container, Iterable, Iterator, NamedTuple, Sequence

from gpuferry.agent.env import environments, uv
from gpuferry.agent.queue.ledger import F_OFD_GETLK, FLOCK, Ledger
from gpuferry.agent.queue.waitlist import PARKED, PREPARING
from gpuferry.agent.store import outputs, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pin
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.quantities import count_of

_FRAMEWORKS = ("tensorflow", "torch", "jax")


class Garbage(NamedTuple):
    """Paths that can go, and what the user would call them."""

    kind: str
    name: str
    paths: Sequence[Path]


class Users:
    """The jobs and uploads that remain once the jobs in `gone` are removed."""

    def __init__(
        self, root: Root, gone: Collection[str], active: Collection[Job], pinned: Sequence[Pin]
    ) -> None:
        self.root = root
        self.gone = gone
        self.active = active
        self.pinned = pinned

    @cached_property
    def trees(self) -> set[str]:
        kept = (job for job in Job.each(self.root) if job.id not in self.gone)
        trees = {digest for job in kept for digest in job.plan.cargo.trees}
        return trees.union(*(pin.trees for pin in self.pinned))

    @cached_property
    def blobs(self) -> set[str]:
        tools = (job.plan.blobs for job in self.active)
        return _blobs_of(self.root, self.trees).union(*tools, *(pin.blobs for pin in self.pinned))


def content_of_removed_jobs(users: Users) -> Iterator[Garbage]:
    """Yield the code and data that only the removed jobs used."""
    root, store = users.root, BlobStore(users.root)
    code: set[str] = set()
    data: dict[str, set[str]] = {}
    for job_id in users.gone:
        job = Job.open(root, job_id)
        code.update(
            job.plan.cargo.trees, *map(outputs.frozen_trees, (job, *job.trials_with_folders()))
        )
        for path, digest in job.plan.cargo.data.items():
            data.setdefault(path, set()).add(digest)

    def paths_of(trees: set[str]) -> list[Path]:
        trees = trees - users.trees
        blobs = (Path(store.path(digest)) for digest in _blobs_of(root, trees) - users.blobs)
        copies = (p for p in root.prefetched.glob("*") if working_copy.prefetched_tree(p) in trees)
        return [*blobs, *copies, *(view for view in root.data.glob("*") if view.stem in trees)]

    yield from (Garbage("data", path, paths_of(trees)) for path, trees in sorted(data.items()))
    yield Garbage("code", "", paths_of(code.difference(*data.values())))


def everything_unused(users: Users, force: bool) -> Iterator[Garbage]:
    """Yield all that no remaining job uses. The folders of `--cache` go only with `force`."""
    root, active = users.root, users.active
    yield from content_of_removed_jobs(users)
    uploaded = [blob for shard in root.store.glob("*") for blob in _all_but(shard, users.blobs)]
    yield Garbage("uploads", "", uploaded)
    if force and not users.pinned:
        for project in _all_but(root.caches, {job.plan.project_key for job in active}):
            yield Garbage("cache", ", ".join(path.name for path in project.glob("*")), [project])

    # What a job is still preparing has no name yet, so none of its kind can go.
    begun = (t for job in active for t in job.trials_with_folders() if t.status().is_active)
    in_use = [environments.recorded(job) for job in (*active, *begun)]
    if users.pinned or None in in_use:
        return
    views = [view for view in root.data.glob("*") if view.stem not in users.trees]
    folders = (root.partial, root.uploads, root.prefetched)
    copies = (path for folder in folders for path in folder.glob("*"))
    yield Garbage(
        "leftovers", "", [*views, *copies, *root.resolutions.glob("*"), *root.gpu_proofs.glob("*")]
    )
    # First, so that the files which they share count for the environments.
    tools = _all_but(root.tools, ["python", "conda"] if active else [])
    yield Garbage("downloads", "", [*tools, uv.cache_folder(root)])
    for folder in _all_but(root.environments, {used.key or "" for used in in_use if used}):
        yield Garbage("environment", _describe_environment(folder), [folder])


def _describe_environment(folder: Path) -> str:
    record = records.read_cache(folder / "ready.json")
    if not record:
        return "half built"
    packages = record["packages"]
    named = [line for line in packages if line.startswith(tuple(f"{n}==" for n in _FRAMEWORKS))]
    including = f", including {', '.join(named or packages[:3])}" if packages else ""
    return f"Python {record['python_version']} and {count_of(len(packages), 'package')}{including}"


def _blobs_of(root: Root, trees: Iterable[str]) -> set[str]:
    blobs = set(trees)
    for digest in list(blobs):
        # A new store each time, since one would keep every tree in memory.
        listing = BlobStore(root).tree_if_intact(digest)
        blobs.update(entry.content for entry in listing.values() if entry.kind == tree.FILE)
    return blobs


def _all_but(folder: Path, keep: Container[str]) -> list[Path]:
    return [path for path in folder.glob("*") if path.name not in keep]


def abandoned_temporary_files(root: Root) -> Iterator[Path]:
    """Yield dead processes' temporary files. Those in a job's folder go with the job."""
    for folder in (root.path, root.path / "agents", root.data, root.prefetched, root.partial):
        yield from tempfiles.abandoned_in(folder)
    for folder in (root.pins, root.locks, root.queues, root.slurm, root.node_facts):
        yield from tempfiles.abandoned_in(folder, depth=3)


def incomplete_jobs(root: Root, known: Container[str], active: tuple[str, ...]) -> Iterator[Path]:
    """Yield job folders that were half made or half removed. No job may be arriving."""
    for name in files.names_in(root.jobs):
        group = root.jobs / name
        # An active job may be making the folders of its nodes.
        if name in known or name.startswith(active) or (group / "0" / "job.json").exists():
            continue
        if not (tempfiles.is_marked(group, "0") or tempfiles.is_marked(group / "0", "job.json")):
            yield group


def stale_queue_entries(root: Root, ended: Container[str]) -> Iterator[Path]:
    for stage in (PREPARING, PARKED):
        for entry in root.queues.glob(f"*/jobs/*{stage}"):
            group = entry.name.partition(".")[0]
            if group in ended or not (root.jobs / group / "0" / "job.json").exists():
                yield entry


def abandoned_ledger_files() -> Iterator[Path]:
    """Yield the halves of ledger entries, which reading the ledger does not drop."""
    ledger = Ledger()
    ledger.snapshot()
    for folder in ledger.own_folders():
        yield from tempfiles.abandoned_in(folder)
        for lock in folder.glob("*.lock"):
            with suppress(OSError), open(lock, "rb") as file:
                asked = FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0)
                kind = FLOCK.unpack(fcntl.fcntl(file, F_OFD_GETLK, asked))[0]
                if kind == fcntl.F_UNLCK and not os.path.lexists(lock.with_suffix(".json")):
                    yield lock
