"""Freeing disk on a host, without touching what a job needs or what nobody has fetched."""

from __future__ import annotations

import errno
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Callable, Collection, Container, Iterable, Iterator, Sequence

from gpuferry.agent import debris, environments, files, outputs, pins, tree, uv
from gpuferry.agent.custody import Custody
from gpuferry.agent.distributed.tasks import tasks_of
from gpuferry.agent.jobs import Job, State
from gpuferry.agent.pins import Pin
from gpuferry.agent.quantities import count_of
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.store import Store

_RESENT_WITHIN_S = 24 * 3600


def clean(
    root: Root,
    custody_of: Callable[[Job], Custody],
    only: Sequence[str],
    older_than_s: float,
    force: bool,
    dry_run: bool,
    kept_elsewhere: Sequence[str] = (),
) -> Json:
    """Remove the finished jobs (or `only` these), and then whatever no remaining job uses."""
    # Reviving a supervisor waits for cleaning, so it has to come first.
    states = {job.id: custody_of(job).state(job) for job in Job.each(root)}
    chosen, held_back = set(only), set(kept_elsewhere)
    with pins.keeping_senders_waiting(root):
        pinned = pins.live_pins(root)  # first: a pin turns into a job
        wholes, active, newer = _take_stock(root, states)
        if force:  # a job that is named, and whose host has gone silent, is given up
            named = [job for job in active if job.id in chosen]
            active -= {job for job in named if custody_of(job).is_unheard_of(job)}
        needed = {job_id for pin in pinned for job_id in pin.jobs}
        starting = [each for job in active for each in (job, *job.trials())]
        needed.update(
            job.plan.cargo.resumed_job or "" for job in starting if not job.task.work.exists()
        )
        needed.update(job.plan.shape.resumes or "" for job in active if job.plan.shape)
        needed = {job_id.partition(".")[0] for job_id in needed}
        spared = [{"id": job_id, "reason": "a newer ferry made it"} for job_id in newer]
        spared += [{"id": id, "reason": "a sweep is cleaned whole"} for id in only if "." in id]
        removed: list[str] = []
        doomed: list[Path] = []
        active_ids = {job.id for job in active}
        for name, ids in wholes.items():
            ended = max(states.get(job_id, State()).ended or 0 for job_id in ids)
            if (only and name not in chosen) or time.time() - ended < older_than_s:
                continue
            if going := next((job_id for job_id in ids if job_id in active_ids), None):
                spared.append({"id": name, "reason": f"it is {states.get(going, State()).state}"})
                continue
            parts = [Job(root, job_id) for job_id in ids]
            reason: str | None
            if custody_of(parts[0]).has_offspring(parts[0]):
                reason = "a job that it submitted works in its folder"
            elif name in needed:
                reason = "another job is starting from it"
            elif not force and any(pins.is_followed(part.path) for part in parts):
                reason = "its logs are being read"
            else:
                reason = None if force else _has_unfetched(parts, Store(root))
            if reason:
                spared.append({"id": name, "reason": reason})
            elif name not in held_back:
                removed.append(name)
                doomed += (each.path for job in parts for each in (job, *job.trials_with_folders()))
        gone = {job_id for name in removed for job_id in wholes[name]}
        if not (only or older_than_s or newer):
            kept = (job for job in Job.each(root) if job.id not in gone)
            doomed += _unused(root, kept, active, pinned, force)
            all_ids = {job_id for ids in wholes.values() for job_id in ids}
            doomed += _debris(root, all_ids, active_ids, is_receiving=bool(pinned))
        freed_bytes = _size(set(doomed))
        if not dry_run:
            _remember(root, gone)
            _remove(doomed)
            for job_id in gone:
                with suppress(OSError):  # others of its group remain
                    (root.jobs / job_id).rmdir()
    return {"removed": removed, "kept": spared, "freed_bytes": freed_bytes}


def _take_stock(
    root: Root, states: dict[str, State]
) -> tuple[dict[str, list[str]], set[Job], list[str]]:
    """The ids, a distributed job's with its nodes'; the active jobs; and a later release's."""
    wholes: dict[str, list[str]] = {}
    newer: list[str] = []
    active = set()
    for job in Job.each(root, on_newer=newer.append):
        wholes.setdefault(job.plan.shape.job if job.plan.shape else job.id, []).append(job.id)
        if states.get(job.id, State()).is_active:
            active.add(job)
    return wholes, active, newer


def _has_unfetched(parts: Sequence[Job], store: Store) -> str | None:
    writers = [writer for job in parts for writer in _writers(job)]
    if unfetched := sum(len(outputs.unfetched(writer, store)) for writer in writers):
        return f"it has {count_of(unfetched, 'file')} that nobody has fetched"
    return None


def _writers(job: Job) -> list[Job]:
    if job.plan.is_node:
        return [task for task in tasks_of(job) if not task.task.work.is_symlink()]
    return job.trials_with_folders() if job.plan.sweep else [job]


def _unused(
    root: Root,
    kept: Iterable[Job],
    active: Collection[Job],
    pinned: Sequence[Pin],
    force: bool,
) -> Iterator[Path]:
    trees = {digest for pin in pinned for digest in pin.trees}
    trees.update(digest for job in kept for digest in job.plan.cargo.trees)
    blobs = {*trees, *(digest for pin in pinned for digest in pin.blobs)}
    blobs.update(digest for job in active for digest in job.plan.blobs)
    for digest in trees:
        entries = Store(root).tree_if_intact(digest).values()  # one store would remember them all
        blobs.update(entry.content for entry in entries if entry.kind == tree.FILE)
    for shard in _all_but(root.store, ()):
        yield from _all_but(shard, blobs)
    if force and not pinned:
        yield from _all_but(root.caches, {job.plan.project_key for job in active})

    # What a job is still preparing has no name yet, so none of its kind can go.
    begun = (t for job in active for t in job.trials_with_folders() if t.state().is_active)
    in_use = [environments.recorded(job) for job in (*active, *begun)]
    if pinned or None in in_use:
        return
    yield from _all_but(root.partial, ())
    yield from _all_but(root.spares, ())
    yield from (view for view in _all_but(root.data, ()) if view.stem not in trees)
    yield from _all_but(root.environments, {used.key or "" for used in in_use if used})
    yield from _all_but(root.resolutions, ())
    yield from _all_but(root.proofs, ())
    yield from _all_but(root.tools, ["python", "conda"] if active else [])
    yield uv.cache_folder(root)


def _debris(
    root: Root, ids: set[str], active_ids: set[str], *, is_receiving: bool
) -> Iterator[Path]:
    yield from debris.abandoned_drafts(root)
    yield from debris.in_ledger()
    yield from debris.stale_tickets(root, ids - active_ids)
    if not is_receiving:
        yield from debris.ruins(root, ids, tuple(active_ids))


def _all_but(folder: Path, keep: Container[str]) -> list[Path]:
    return [path for path in folder.glob("*") if path.name not in keep]


def _size(paths: set[Path]) -> int:
    """The bytes that removing `paths` frees. A file counts only if all its links go."""
    links_seen: Counter[int] = Counter()
    total = 0
    for top in (path for path in paths if paths.isdisjoint(path.parents)):
        inside = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
        for path in inside if top.is_dir() else [str(top)]:
            with suppress(FileNotFoundError):
                info = os.lstat(path)
                links_seen[info.st_ino] += 1
                if links_seen[info.st_ino] == info.st_nlink:
                    total += info.st_blocks * 512
                    del links_seen[info.st_ino]
    return total


def _remember(root: Root, job_ids: Iterable[str]) -> None:
    """A client that lost the host's reply sends its job again, which must not run again."""
    since = time.time() - _RESENT_WITHIN_S
    with suppress(OSError):
        for name in files.names_in(root.cleaned):
            if (root.cleaned / name).stat().st_mtime < since:
                (root.cleaned / name).unlink()
        for job_id in job_ids:
            if (root.jobs / job_id / "0" / "job.json").stat().st_mtime > since:
                (files.private_folder(root.cleaned) / job_id).touch(0o600)


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        # The record that makes a folder count goes first, so that half of one is never used.
        for marker in ("job.json", "ready.json"):
            with suppress(OSError):
                (path / marker).unlink()
        try:
            files.remove(path)
        except OSError as error:  # a latecomer has put a file in it, which the next `clean` finds
            if error.errno != errno.ENOTEMPTY:
                raise
