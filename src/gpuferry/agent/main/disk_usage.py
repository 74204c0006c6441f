"""`ferry du` on a host: the disk use of ferry's root folder, by job, environment and so on."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

from gpuferry.agent.env import uv
from gpuferry.agent.main.clean import describe_environment
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, records
from gpuferry.core.system.records import Json


def measure(root: Root) -> Json:
    """Return the `parts` with their bytes and files. A shared file counts for its first part."""
    seen_links: set[int] = set()
    counted: set[str] = set()
    rows = []
    for kind, name, paths in _parts(root):
        size = count = 0
        for info in _walk(map(str, paths), counted):
            if info.st_ino not in seen_links:
                size, count = size + info.st_blocks * 512, count + 1
            if info.st_nlink > 1:
                seen_links.add(info.st_ino)
        counted.update(map(str, paths))
        if count:
            rows.append({"kind": kind, "name": name, "bytes": size, "files": count})
    return {"root": str(root.path), "parts": rows, "free_bytes": files.free_bytes(root.path)}


def _parts(root: Root) -> Iterator[tuple[str, str, list[Path]]]:
    folders: dict[str, list[Path]] = {}  # by job id; a distributed job includes its nodes
    data_names, cache_names = {}, {}
    for job in Job.each(root):
        plan, project = job.plan, os.path.basename(job.plan.spec.get("project") or "")
        folders.setdefault(plan.shape.job if plan.shape else job.id, []).append(job.path.parent)
        data_names.update({digest: f"{project}/{path}" for path, digest in plan.cargo.data.items()})
        cache_names[plan.project_key] = f"{project}/"
    yield from (("job", job_id, paths) for job_id, paths in folders.items())
    for folder in root.environments.glob("*"):
        yield "environment", describe_environment(folder), [folder]
    for folder in root.images.glob("*"):
        yield "image", records.read_cache(folder / "ready.json").get("name", ""), [folder]
    for view in root.data.glob("*"):
        yield "data", data_names.get(view.stem, "of no job"), [view]
    for cache in root.caches.glob("*/*"):
        yield "cache", cache_names.get(cache.parent.name, "") + cache.name, [cache]
    yield "code", "", [root.store, root.prefetched]
    yield "downloads", "", [root.tools, uv.cache_folder(root)]
    yield "other", "", [root.path]


def _walk(tops: Iterable[str], skipped: set[str]) -> Iterator[os.stat_result]:
    pending = list(tops)
    while pending:
        if (path := pending.pop()) in skipped:
            continue
        with suppress(OSError):
            yield os.lstat(path)
            if not os.path.islink(path) and os.path.isdir(path):
                pending += (f"{path}/{name}" for name in os.listdir(path))
