"""A job's outputs: finding the files it created or changed, and recording which were fetched."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Dict, List, NamedTuple

from gpuferry.agent.store import scanning, working_copy, writes
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins, wait_for_cleaning
from gpuferry.core.model import tree
from gpuferry.core.model.state import State
from gpuferry.core.model.tree import Tree
from gpuferry.core.rpc.download import OutputListing
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import DISK_FULL
from gpuferry.core.system.records import Json

Versions = Dict[str, List[int]]  # by path: a file's size, mtime and ctime


class Outputs(NamedTuple):
    entries: Tree  # with the folders that lead to them; files are not hashed
    ctimes_ns: dict[str, int]


def find(job: Job, store: BlobStore) -> Tree:
    return _outputs(job, store).entries


def describe(job: Job, store: BlobStore) -> OutputListing:
    is_final = not job.status().is_active
    found, status = _outputs(job, store), job.status()
    code = store.entries_if_intact(job.plan.cargo.code) if found.entries else ()
    is_first_run = status.state == State.RUNNING and job.task.last_attempt().number == 1
    return OutputListing(
        *found,
        originals={path: entry.content for path, entry in code if path in found.entries},
        cut_short=writes.cut_short(job.task),
        is_healthy=is_first_run or status.state == State.SUCCEEDED,
        is_final=is_final,
    )


def _outputs(job: Job, store: BlobStore) -> Outputs:
    baseline, scan = tree.Cursor(working_copy.baseline(store, job.plan)), scanning.Scan(job)
    fetched = {path for path, *_ in _fetched(job)}
    present, checked_out_ns = scan.entries, 0
    with suppress(FileNotFoundError):
        checked_out_ns = job.task.checkout_mark.stat().st_ctime_ns

    def differs(path: str) -> bool:
        entry, original = present[path], baseline.find(path)
        # A file that was changed back has to replace the edit that was fetched.
        if original is None or path in fetched:
            return True
        if (entry.kind, entry.size) != (original.kind, original.size):
            return True
        if entry.kind != tree.FILE:
            return entry.content != original.content
        if entry.mtime_ns == original.mtime_ns and scan.ctimes_ns[path] < checked_out_ns:
            return False
        try:
            return _digest_of(job.task.locate(path), scan.ctimes_ns[path]) != original.content
        except OSError:
            return True

    on_the_way_to_mounts = {parent for path in job.plan.mounts for parent in tree.parents(path)}
    # No client accepts a `.git`, since git would run what is in it.
    candidates = (path for path in sorted(present) if not tree.is_in_git_folder(path))
    changed = {path for path in candidates if path not in on_the_way_to_mounts and differs(path)}
    not_its_own = {**job.task.built(), **job.task.borrowed()}
    changed -= {p for p, entry in not_its_own.items() if p in changed and entry.is_like(present[p])}
    folders = {path.rpartition("/")[0] for path in changed} - {""}
    changed.update(folders, *map(tree.parents, folders))
    return Outputs(
        {path: present[path] for path in sorted(changed)},
        {path: scan.ctimes_ns[path] for path in changed if present[path].kind == tree.FILE},
    )


@lru_cache(maxsize=20_000)
def _digest_of(file: Path, ctime_ns: int) -> str:
    """Hash a file, once for each ctime, since `ferry ui` asks for the outputs again and again."""
    return files.hash_of(file).hexdigest()


def _fetched(job: Job) -> set[tuple[str, int, int, int | None]]:
    """Return each fetched path with its version. The ctime is None where none was recorded."""
    fetched: set[tuple[str, int, int, int | None]] = set()
    for name in files.names_in(job.path / "fetched"):
        if record := records.read(job.path / "fetched" / name):
            for path, (size, mtime_ns) in record["files"].items():
                fetched.add((path, size, mtime_ns, record.get("ctimes", {}).get(path)))
    return fetched


def unfetched(job: Job, store: BlobStore) -> Versions:
    """Return the output files whose present version no client has fetched."""
    fetched, found = _fetched(job), _outputs(job, store)
    rest = {}
    for path, entry in found.entries.items():
        size, mtime_ns, ctime_ns = entry.size, entry.mtime_ns, found.ctimes_ns.get(path, 0)
        is_new = all((path, size, mtime_ns, ctime) not in fetched for ctime in (ctime_ns, None))
        if is_new and entry.kind in (tree.FILE, tree.UNREADABLE):
            rest[path] = [size, mtime_ns, ctime_ns]
    return {} if rest and _receipt_for(job, rest).exists() else rest


def mark_fetched(job: Job, versions: Versions) -> None:
    """Record the versions of files that a client has verified and synced."""
    record = {
        "files": {path: version[:2] for path, version in versions.items()},
        "ctimes": {path: version[2] for path, version in versions.items()},
    }
    try:
        (job.path / "fetched").mkdir(0o700, exist_ok=True)
        records.write(job.path / "fetched" / _name_of(versions), record)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        # A full disk is when `clean` is needed. An empty file can still say that all was fetched.
        rest = unfetched(job, BlobStore(job.root))
        if not rest.items() <= versions.items():
            raise
        _receipt_for(job, rest).touch(0o600)


def _receipt_for(job: Job, versions: Versions) -> Path:
    return job.path / f"fetched-{_name_of(versions)}"


def _name_of(versions: Versions) -> str:
    return files.digest_of(repr(sorted(versions.items())).encode())[:16]


def freeze_sandbox(job: Job, pins: Pins) -> str:
    """Store all of the job's files as a tree, so that it can be resumed on another host."""
    pins.add(jobs=[job.id])
    return _freeze(job, scanning.readable(scanning.scan(job)), pins)[0]


def freeze_outputs(job: Job, pins: Pins) -> Json:
    """Store the outputs, and those that the job inherited, for a job that starts `--from` it."""
    pins.add(jobs=[job.id])
    store = BlobStore(job.root)
    code, inherited = (
        dict(store.entries_if_intact(digest)) if digest else {}
        for digest in (job.plan.cargo.code, job.plan.cargo.inherited)
    )
    wanted = {*find(job, store), *inherited}

    def is_of_a_clone(path: str) -> bool:
        folder, git, _ = f"/{path}/".partition("/.git/")
        return bool(git) and folder[1:] in wanted and f"{folder[1:]}/.git" not in code

    present = scanning.readable(scanning.scan(job))
    # A file that the job rewrote is a result, even if it came out the same as the user's.
    saved = (p for p in present.keys() & code.keys() if present[p].mtime_ns != code[p].mtime_ns)
    rewritten = [path for path in saved if not tree.is_in_git_folder(path)]
    wanted.update(rewritten, *map(tree.parents, rewritten))
    chosen = {path: e for path, e in present.items() if path in wanted or is_of_a_clone(path)}
    return {
        "entries": _freeze(job, chosen, pins)[1],
        "originals": {path: code[path] for path in chosen.keys() & code.keys()},
        "cut_short": writes.cut_short(job.task),
    }


def frozen_trees(job: Job) -> list[str]:
    """Return the trees stored from this job for later jobs, which `clean` removes with the job."""
    return files.names_in(job.path / "frozen")


def _freeze(job: Job, content: Tree, pins: Pins) -> tuple[str, Tree]:
    frozen = {
        path: entry._replace(content=files.hash_of(job.task.locate(path)).hexdigest())
        if entry.kind == tree.FILE
        else entry
        for path, entry in content.items()
    }
    store, encoded = BlobStore(job.root), tree.encode(frozen)
    pins.add(trees=[files.digest_of(encoded)])
    digest = store.add(encoded)
    (files.private_folder(job.path / "frozen") / digest).touch(0o600)
    wait_for_cleaning(job.root)
    for path, entry in frozen.items():
        if entry.kind == tree.FILE:
            store.add_copy(job.task.locate(path), entry)
    return digest, frozen
