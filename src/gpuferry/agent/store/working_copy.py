"""Makes a job's working copy from trees: checks out its code and mounts its data.

While a job runs, a copy is prefetched, so that the project's next job only has to apply its edits.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable

from gpuferry.agent.store import data_sets, scanning
from gpuferry.agent.store.blobs import BlobStore, is_sealed
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.plan import DATA_NAME, Plan
from gpuferry.core.model.tree import Entries, Entry
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import this_boot
from gpuferry.core.system.this_agent import host_name

MakeFile = Callable[[Entry, str], None]
_PREFETCH_MIN_FILES = 100  # fewer are copied in no time
_PREFETCH_MAX_BYTES = 100 * 10**6  # more is not worth the quota
_PREFETCH_MAX_AGE_S = 24 * 3600  # scratch filesystems purge old files


def baseline(store: BlobStore, plan: Plan) -> Entries:
    """Yield the files of the working copy that the job did not make."""
    return _without_mounts(_layered(store.entries_if_intact, plan), plan)


def starting_entries(root: Root, plan: Plan) -> Entries:
    inputs, store = plan.cargo, BlobStore(root)
    if inputs.resumed_job:
        earlier = scanning.readable(scanning.scan(Job.open(root, inputs.resumed_job)))
        return _without_mounts(sorted(earlier.items()), plan)
    if inputs.resumed_tree:
        return _without_mounts(store.entries(inputs.resumed_tree), plan)
    return _without_mounts(_layered(store.entries, plan), plan)


def starting_size(root: Root, plan: Plan) -> int:
    return sum(entry.size for _, entry in starting_entries(root, plan))


def _layered(read: Callable[[str], Entries], plan: Plan) -> Entries:
    code, inherited = read(plan.cargo.code), plan.cargo.inherited
    return sorted(tree.overlay(dict(code), dict(read(inherited))).items()) if inherited else code


def _without_mounts(entries: Entries, plan: Plan) -> Entries:
    mounts = plan.mounts
    return (row for row in entries if not tree.is_under(row[0], mounts)) if mounts else entries


def link_target(path: str, host_path: str) -> Path:
    target = Path.home() / os.path.expanduser(host_path)
    if not target.exists():
        raise FerryError(
            f"--link {path}: {host_name()} has no {target}",
            f"correct the path (quote a ~, or your shell expands it), "
            f"or --data {path} if it is on your machine",
        )
    return target


def make(job: Job, wait: Callable[[], None]) -> None:
    """Make the sandbox and the copy in it, unless it exists. It appears whole or not at all."""
    task = job.task
    if task.sandbox.exists():
        return
    temporary = task.sandbox.with_name("work.draft")
    files.remove(temporary)
    try:
        _fill(job, temporary, wait)
        _hide_repositories_above(task.path)
        if not job.plan.cargo.resumed_job and not job.plan.cargo.resumed_tree:
            task.checkout_mark.touch(0o600)  # all files older than this are as they were sent
        temporary.rename(task.sandbox)
    finally:
        files.remove(temporary)  # half a copy must not keep a full disk full


def _fill(job: Job, sandbox: Path, wait: Callable[[], None]) -> None:
    plan, store, work = job.plan, BlobStore(job.root), sandbox / job.task.project_path
    content = starting_entries(job.root, plan)
    files.private_folder(work.parent)
    if plan.cargo.resumed_job:
        earlier = Job.open(job.root, plan.cargo.resumed_job).task

        def copy(entry: Entry, target: str) -> None:
            source = earlier.locate(os.path.relpath(target, work))
            files.copy_file(source, target, entry.size, entry.mode, entry.mtime_ns)

        modes = check_out(content, work, copy)
    else:
        modes = check_out(content, work, _copying_from(store), _take_prefetched(job, store, work))
    add_mounts(job, work, wait)
    if plan.folder:
        tree.place_in(work, plan.folder).mkdir(exist_ok=True)
    for path, mode in modes.items():
        os.chmod(f"{work}/{path}", mode | 0o500)
    # What the tree has under `PARENT` belongs in the folder above.
    while work != sandbox and (beside := work / tree.PARENT).is_dir() and not beside.is_symlink():
        for name in os.listdir(beside):
            os.rename(beside / name, work.parent / name)
        beside.rmdir()
        work = work.parent


def lay_over(job: Job) -> None:
    """Add inherited files that were unknown when the copy was made. Safe to call again."""
    store = BlobStore(job.root)
    for path, entry in _without_mounts(store.entries(job.plan.cargo.inherited or ""), job.plan):
        target = job.task.make_place(path)
        with suppress(FileNotFoundError):
            present = Entry.from_stat(target.lstat(), str(target))
            unhashed = entry._replace(content="") if entry.kind == tree.FILE else entry
            if present and (present.kind == entry.kind == tree.FOLDER or present == unhashed):
                continue
        files.remove(target)
        _make(entry, str(target), _copying_from(store))
    job.task.checkout_mark.touch(0o600)


def _make(entry: Entry, target: str, make_file: MakeFile) -> None:
    if entry.kind == tree.FOLDER:
        os.mkdir(target, 0o700)
    elif entry.kind == tree.LINK:
        os.symlink(entry.content, target)
    else:
        make_file(entry, target)


def _hide_repositories_above(folder: Path) -> None:
    """Keep git from taking, say, the dotfiles in the user's home for the job's repository."""
    if any(os.path.lexists(parent / ".git") for parent in folder.resolve().parents):
        (folder / ".git").write_text("gitdir: /the-project-is-in-no-repository\n")


def add_mounts(job: Job, folder: Path, wait: Callable[[], None]) -> None:
    plan = job.plan
    for path, digest in plan.cargo.data.items():
        tree.place_in(folder, path).symlink_to(data_sets.shared_view(job.root, digest, wait))
    for path, host_path in plan.links.items():
        tree.place_in(folder, path).symlink_to(link_target(path, host_path))
    for path in plan.caches:
        cache = job.root.caches / tree.check_path(f"{plan.project_key}/{path}")
        tree.place_in(folder, path).symlink_to(files.private_folder(cache))


def check_data(job: Job, wait: Callable[[], None]) -> None:
    """Make sure that the job's `--data` is still whole, since a purge may come while it waits."""
    for path, digest in job.plan.cargo.data.items():
        if (mount := job.task.locate(path)).is_symlink():
            view = data_sets.shared_view(job.root, digest, wait)
            if os.readlink(mount) != str(view):
                with tempfiles.replacing(mount) as temporary:
                    temporary.symlink_to(view)


def keep_writes_to_data(job: Job) -> list[str]:
    """Copy what has been written into the job's `--data` to `PATH.written`, where it is an output.

    Data is read-only by its modes, which root ignores. Return the paths that had such files.
    """
    written = []
    for path, digest in job.plan.cargo.data.items() if os.geteuid() == 0 else ():
        view = job.task.locate(path).resolve()
        if job.root.data.resolve() not in view.parents or data_sets.check_and_stamp(view.parent):
            continue
        if not (data := dict(BlobStore(job.root).entries_if_intact(digest))):
            continue
        inside = (Path(folder, name) for folder, _, names in os.walk(view) for name in names)
        for file in inside if view.is_dir() else [view]:
            info, name = file.stat(), str(file.relative_to(view.parent))
            if not (name in data and is_sealed(info, data[name].size)):
                copy = job.task.make_place(f"{path}.written{name[len(DATA_NAME) :]}")
                copy.unlink(missing_ok=True)
                files.copy_file(file, copy, info.st_size, 0o644, info.st_mtime_ns)
                written.append(path)
    return sorted(set(written))


def _copying_from(store: BlobStore) -> MakeFile:
    def copy(entry: Entry, target: str) -> None:
        files.copy_file(store.path(entry.content), target, entry.size, entry.mode, entry.mtime_ns)

    return copy


def check_out(
    content: Entries, top: Path, make_file: MakeFile, present: Entries = ()
) -> dict[str, int]:
    """Turn `top`, which holds `present`, into `content`. Return the modes to set on its folders.

    Each entry goes into a folder made here, so nothing is ever written or removed through a link.
    """
    top.mkdir(0o700, exist_ok=True)
    modes: dict[str, int] = {}
    for path, old, new in tree.side_by_side(present, content):
        parent = path.rpartition("/")[0]
        if parent and parent not in modes:
            if new:
                raise FerryError(f"refused {path!r}, which is not inside a folder of the project")
            continue  # the old entry was removed with its folder
        if new and new.kind == tree.FOLDER:
            modes[path] = new.mode
        if old and new and (old == new or old.kind == new.kind == tree.FOLDER):
            continue
        if old:
            files.remove(top / path)
        if new:
            _make(new, f"{top}/{path}", make_file)
    return modes


def _take_prefetched(job: Job, store: BlobStore, target: Path) -> Entries:
    """Move the project's prefetched copy to `target` if there is one, and return its entries."""
    taken = tempfiles.name_for(target)
    try:
        os.rename(_prefetch_folder(job), taken)
        record = records.read(taken / "spare.json")
        # The copy was never synced to disk, so it cannot be trusted after a reboot.
        if (
            record
            and record["boot"] == this_boot()
            and time.time() - record["made"] < _PREFETCH_MAX_AGE_S
        ):
            content = store.entries(record["tree"])
            os.rename(taken / "copy", target)
            return content
    except OSError:
        pass
    finally:
        files.remove(taken)
    return ()


def prefetched_tree(folder: Path) -> str | None:
    """Return the hash of the code in a prefetched copy."""
    return records.read_cache(folder / "spare.json").get("tree")


def prefetch_in_background(job: Job) -> None:
    if os.fork() == 0:
        try:
            os.closerange(3, 1024)  # above all, this process must not hold the lease's lock
            os.nice(19)
            time.sleep(0.1)  # let the job start first
            _prefetch(job)
        finally:
            os._exit(0)


def _prefetch(job: Job) -> None:
    store, code = BlobStore(job.root), job.plan.cargo.code
    sizes = [entry.size for _, entry in store.entries(code)]
    if (
        len(sizes) < _PREFETCH_MIN_FILES
        or sum(sizes) > _PREFETCH_MAX_BYTES
        or _prefetch_folder(job).exists()
    ):
        return
    temporary = files.private_folder(tempfiles.name_for(_prefetch_folder(job)))
    with suppress(OSError):
        check_out(store.entries(code), temporary / "copy", _copying_from(store))
        record = {"tree": code, "boot": this_boot(), "made": time.time()}
        records.write(temporary / "spare.json", record)
        os.rename(temporary, _prefetch_folder(job))
    files.remove(temporary)


def _prefetch_folder(job: Job) -> Path:
    return job.root.prefetched / tree.check_path(job.plan.project_key)
