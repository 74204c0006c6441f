"""`ferry clean` on a host: freeing disk, but never what a job needs or nobody has fetched."""

from __future__ import annotations

import errno
import os
import time
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Callable, Collection, Container, Iterable, Iterator, NamedTuple, Sequence

from gpuferry.agent.distributed.node.tasks import writers_of
from gpuferry.agent.env import environments, uv
from gpuferry.agent.queue.ledger import Ledger
from gpuferry.agent.queue.waitlist import PARKED, PREPARING
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.store import outputs, pins, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import REMOVED, Job, surviving_files
from gpuferry.agent.store.pins import Pin
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import Status
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.quantities import count_of, first_few
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import PACKAGE_FOLDER

_RESENT_WITHIN_S = 24 * 3600
_AGENT_IN_USE_S = 3600  # an agent counts as in use for this long after its last start


def clean(
    root: Root,
    controller_of: Callable[[Job], JobController],
    only: Sequence[str],
    older_than_s: float,
    force: bool,
    dry_run: bool,
    approved: Sequence[str] | None = None,
    only_jobs: bool = False,
) -> Json:
    """Remove the finished jobs (or `only` these), and then whatever no remaining job uses.

    A client first asks in a dry run with `only_jobs` which jobs could go. It fetches their records,
    and then calls again with those that may be removed as `approved`.
    """
    # Read statuses before locking: that may revive a supervisor, which waits for cleaning to end.
    states = {job.id: controller_of(job).status(job) for job in Job.each(root)}
    chosen, allowed = set(only), None if approved is None else set(approved)
    with pins.blocking_uploads(root):
        # Read the pins before listing the jobs, since a pinned upload may become a job in between.
        pinned = pins.live_pins(root)
        groups, active, newer = _list_jobs(root, states)
        if force:  # give up the named jobs whose hosts have gone silent
            named = [job for job in active if job.id in chosen]
            active -= {job for job in named if controller_of(job).is_status_stale(job)}
        needed, active_ids = _starting_points(active, pinned), {job.id for job in active}

        def reason_to_keep(name: str, ids: list[str]) -> str | None:
            if going := next((job_id for job_id in ids if job_id in active_ids), None):
                return f"it is {states.get(going, Status()).state}"
            parts = [Job.open(root, job_id) for job_id in ids]
            if controller_of(parts[0]).has_child_jobs(parts[0]):
                return "a job that it submitted works in its folder"
            if name in needed:
                return "a job that is starting needs it"
            if not force and any(pins.is_followed(part.path) for part in parts):
                return "its logs are being read"
            return None if force else _has_unfetched(parts, BlobStore(root))

        spared = [{"id": job_id, "reason": "a newer ferry made it"} for job_id in newer]
        spared += [{"id": id, "reason": "a sweep is cleaned whole"} for id in only if "." in id]
        removed: list[str] = []
        for name, ids in groups.items():
            ended = max(states.get(job_id, Status()).ended or 0 for job_id in ids)
            if (only and name not in chosen) or time.time() - ended < older_than_s:
                continue
            if reason := reason_to_keep(name, ids):
                spared.append({"id": name, "reason": reason})
            elif allowed is None or name in allowed:
                removed.append(name)
        if only_jobs:
            nodes = [job_id for name in removed for job_id in groups[name] if job_id != name]
            return {"removed": removed, "kept": spared, "nodes": nodes, "freed": []}
        gone = {job_id for name in removed for job_id in groups[name]}
        found = [_Garbage("jobs", "", _folders_of(root, gone))]
        users = LiveReferences(root, gone, active, pinned)
        # Nothing is known of what a later release's job uses.
        if (only or older_than_s) and gone and not newer:
            found += _content_of_removed_jobs(users)
        elif not (only or older_than_s or newer):
            all_ids = {job_id for ids in groups.values() for job_id in ids}
            found += _everything_unused(users, force)
            purged = {} if force else _purged_jobs(root, all_ids)
            spared += [{"id": id, "reason": reason} for id, reason in purged.items()]
            found.append(_leftovers(root, {*all_ids, *purged}, active_ids, bool(pinned)))
        account = _account(found)
        if not dry_run:
            _remember(root, gone)
            for job_id in gone:
                with suppress(OSError):  # a full disk can refuse even a rename
                    Job.open(root, job_id).mark_removed()
            _remove(path for each in found for path in each.paths)
            for job_id in gone:
                (root.jobs / job_id / REMOVED).unlink(missing_ok=True)
                with suppress(OSError):  # other folders of the job's group remain
                    (root.jobs / job_id).rmdir()
    freed_bytes = sum(row["bytes"] for row in account)
    return {"removed": removed, "kept": spared, "freed_bytes": freed_bytes, "freed": account}


def remove_upload(root: Root, digests: Collection[str]) -> None:
    """Remove a failed upload's blobs and data sets, unless a job or another upload needs them."""
    store = BlobStore(root)
    store.drop_partials(digests)
    with pins.blocking_uploads(root):
        pinned = pins.live_pins(root)
        newer: list[str] = []
        jobs = list(Job.each(root, on_newer=newer.append))
        if not newer:
            users = LiveReferences(root, set(), jobs, pinned)
            _remove(Path(store.path(digest)) for digest in users.unused_blobs.intersection(digests))
            spare = set(digests) - users.trees
            _remove(view for view in root.data.glob("*") if view.stem in spare)


def _starting_points(active: Collection[Job], pinned: Sequence[Pin]) -> set[str]:
    """Return the jobs whose folders another job is about to copy."""
    needed = {job_id for pin in pinned for job_id in pin.jobs}
    starting = [each for job in active for each in (job, *job.trials())]
    needed.update(
        job.plan.cargo.resumed_job or "" for job in starting if not job.task.work.exists()
    )
    needed.update(step for job in active for step in job.plan.after)
    needed.update(job.plan.shape.resumes or "" for job in active if job.plan.shape)
    return {job_id.partition(".")[0] for job_id in needed}


def _folders_of(root: Root, job_ids: Iterable[str]) -> list[Path]:
    jobs = (Job.open(root, job_id) for job_id in job_ids)
    return [each.path for job in jobs for each in (job, *job.trials_with_folders())]


def _list_jobs(
    root: Root, statuses: dict[str, Status]
) -> tuple[dict[str, list[str]], set[Job], list[str]]:
    """Return job ids grouped with their nodes' ids, the active jobs, and a later release's ids."""
    groups: dict[str, list[str]] = {}
    newer: list[str] = []
    active = set()
    for job in Job.each(root, on_newer=newer.append):
        groups.setdefault(job.plan.shape.job if job.plan.shape else job.id, []).append(job.id)
        if statuses.get(job.id, Status()).is_active:
            active.add(job)
    return groups, active, newer


def _has_unfetched(parts: Sequence[Job], store: BlobStore) -> str | None:
    writers = [writer for job in parts for writer in writers_of(job)]
    if unfetched := [path for writer in writers for path in outputs.unfetched(writer, store)]:
        return f"nobody has fetched {first_few(unfetched)}; use ferry pull"
    return None


def _purged_jobs(root: Root, known: Container[str]) -> dict[str, str]:
    """Return a reason to keep each job whose record was purged while its newer files remain."""
    unknown = (name for name in files.names_in(root.jobs) if name not in known)
    return {
        name: f"a purge has deleted its record; copy what you need from {work}, then use --force"
        for name in unknown
        if (work := surviving_files(root.jobs / name))
    }


def _leftovers(root: Root, ids: set[str], active_ids: set[str], is_receiving: bool) -> _Garbage:
    found = [*_abandoned_temporary_files(root), *Ledger().abandoned_files()]
    found += _stale_queue_entries(root, ids - active_ids)
    # A job or a holder pod keeps running the code of the agent that started it.
    if not (is_receiving or active_ids or root.kubernetes.exists()):
        found += _unused_agents(root)
    if not is_receiving:
        found += _incomplete_jobs(root, ids, tuple(active_ids))
    return _Garbage("leftovers", "", found)


def _account(parts: Sequence[_Garbage]) -> list[Json]:
    """Return the bytes that each part frees. A file counts for the part with its last link."""
    everything = {path for each in parts for path in each.paths}
    counted: set[Path] = set()
    links_seen: Counter[int] = Counter()
    rows = []
    for kind, name, paths in parts:
        total, tops = 0, {p for p in paths if everything.isdisjoint(p.parents)} - counted
        counted |= tops
        for top in tops:
            inside = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
            for path in inside if top.is_dir() else [str(top)]:
                with suppress(FileNotFoundError):
                    info = os.lstat(path)
                    links_seen[info.st_ino] += 1
                    if links_seen[info.st_ino] == info.st_nlink:
                        total += info.st_blocks * 512
                        del links_seen[info.st_ino]
        if total or (name and paths):
            rows.append({"kind": kind, "name": name, "bytes": total})
    return rows


def _remember(root: Root, job_ids: Iterable[str]) -> None:
    """Record cleaned ids: a client that lost a reply resends its job, which must not run twice."""
    since = time.time() - _RESENT_WITHIN_S
    with suppress(OSError):
        for name in files.names_in(root.cleaned):
            if (root.cleaned / name).stat().st_mtime < since:
                (root.cleaned / name).unlink()
        for job_id in job_ids:
            if (root.jobs / job_id / "0" / "job.json").stat().st_mtime > since:
                (files.private_folder(root.cleaned) / job_id).touch(0o600)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        # Delete the record that makes a folder valid first, so a half-removed one is never used.
        for marker in ("job.json", "ready.json"):
            with suppress(OSError):
                (path / marker).unlink()
        try:
            files.remove(path)
        except OSError as error:  # a file was added meanwhile; the next `clean` finds it
            if error.errno != errno.ENOTEMPTY:
                raise


class _Garbage(NamedTuple):
    """Paths that can be removed, with the kind and name that the user is shown."""

    kind: str
    name: str
    paths: Sequence[Path]


class LiveReferences:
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
    def unused_blobs(self) -> set[str]:
        stored = {name for shard in self.root.store.glob("*") for name in os.listdir(shard)}
        tools = (job.plan.blobs for job in self.active)
        pinned = (pin.blobs for pin in self.pinned)
        return stored.difference(_blobs_of(self.root, self.trees), *tools, *pinned)


def _content_of_removed_jobs(users: LiveReferences) -> Iterator[_Garbage]:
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
        blobs = map(Path, map(store.path, users.unused_blobs.intersection(_blobs_of(root, trees))))
        copies = (p for p in root.prefetched.glob("*") if working_copy.prefetched_tree(p) in trees)
        return [*blobs, *copies, *(view for view in root.data.glob("*") if view.stem in trees)]

    yield from (_Garbage("data", path, paths_of(trees)) for path, trees in sorted(data.items()))
    yield _Garbage("code", "", paths_of(code.difference(*data.values())))


def _everything_unused(users: LiveReferences, force: bool) -> Iterator[_Garbage]:
    """Yield all that no remaining job uses. The folders of `--cache` go only with `force`."""
    root, active = users.root, users.active
    yield from _content_of_removed_jobs(users)
    uploaded = [root.store / name[:2] / name for name in users.unused_blobs]
    yield _Garbage("uploads", "", uploaded)
    if force and not users.pinned:
        for project in _all_but(root.caches, {job.plan.project_key for job in active}):
            yield _Garbage("cache", ", ".join(path.name for path in project.glob("*")), [project])

    # An arriving or preparing job has not recorded what it uses, so keep everything below.
    begun = (t for job in active for t in job.trials_with_folders() if t.status().is_active)
    in_use = [environments.recorded(job) for job in (*active, *begun)]
    if users.pinned or None in in_use:
        return
    views = [view for view in root.data.glob("*") if view.stem not in users.trees]
    folders = (root.partial, root.uploads, root.origins, root.prefetched)
    copies = (path for folder in folders for path in folder.glob("*"))
    yield _Garbage(
        "leftovers", "", [*views, *copies, *root.resolutions.glob("*"), *root.gpu_proofs.glob("*")]
    )
    # Downloads come before environments, so that the files they share count for the environments.
    tools = _all_but(root.tools, ["python", "conda", "builds", "shields"] if active else [])
    yield _Garbage("downloads", "", [*tools, uv.cache_folder(root)])
    for folder in _all_but(root.environments, {used.key or "" for used in in_use if used}):
        yield _Garbage("environment", describe_environment(folder), [folder])
    parts = {Path(part) for used in in_use if used for part in (used.image, used.layer) if part}
    for folder in root.images.glob("*"):
        if parts.isdisjoint([folder, *folder.glob("*")]):
            name = records.read_cache(folder / "ready.json").get("name", "half pulled")
            yield _Garbage("image", name, [folder])


def describe_environment(folder: Path) -> str:
    record = records.read_cache(folder / "ready.json")
    if not record:
        return "half built"
    packages = record["packages"]
    named = [line for line in packages if line.partition("==")[0] in environments.FRAMEWORKS]
    including = f", including {', '.join(named or packages[:3])}" if packages else ""
    return f"Python {record['python_version']} and {count_of(len(packages), 'package')}{including}"


def _blobs_of(root: Root, trees: Iterable[str]) -> Iterator[str]:
    """Yield the hashes of the trees and of their files, whether or not each is a blob here."""
    for digest in trees:
        yield digest
        yield from (entry.content for _, entry in BlobStore(root).entries_if_intact(digest))


def _all_but(folder: Path, keep: Container[str]) -> list[Path]:
    return [path for path in folder.glob("*") if path.name not in keep]


def _abandoned_temporary_files(root: Root) -> Iterator[Path]:
    """Yield dead processes' temporary files. Those in a job's folder go with the job."""
    for folder in (root.path, root.agents, root.data, root.prefetched, root.partial):
        yield from tempfiles.abandoned_in(folder)
    for folder in (root.pins, root.locks, root.queues, root.slurm, root.node_facts):
        yield from tempfiles.abandoned_in(folder, depth=3)


def _unused_agents(root: Root) -> Iterator[Path]:
    """Yield other releases' idle agents. Their clients send them again when needed."""
    for agent in _all_but(root.agents, [Path(PACKAGE_FOLDER).parent.name]):
        with suppress(FileNotFoundError):
            if time.time() - agent.stat().st_mtime > _AGENT_IN_USE_S:
                yield agent


def _incomplete_jobs(root: Root, known: Container[str], active: tuple[str, ...]) -> Iterator[Path]:
    """Yield half-made or half-removed job folders. Call it only while no job is arriving."""
    for name in files.names_in(root.jobs):
        group = root.jobs / name
        # An active job may be making the folders of its nodes.
        if name in known or name.startswith(active) or (group / "0" / "job.json").exists():
            continue
        if not (tempfiles.is_marked(group, "0") or tempfiles.is_marked(group / "0", "job.json")):
            yield group


def _stale_queue_entries(root: Root, ended: Container[str]) -> Iterator[Path]:
    for stage in (PREPARING, PARKED):
        for entry in root.queues.glob(f"*/jobs/*{stage}"):
            group = entry.name.partition(".")[0]
            if group in ended or not (root.jobs / group / "0" / "job.json").exists():
                yield entry
