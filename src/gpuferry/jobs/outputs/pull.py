"""Fetches one job's outputs: it lists them, downloads those that are not here, and lands them."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.supply import Advance
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.threads import Background
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs.destinations import Destinations, Pulled
from gpuferry.jobs.outputs.output_dir import forget_lost_versions, record_path
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.link.staging import StagingArea
from gpuferry.link.transfer import Download, Downloader, FailedDownload

AUTOMATIC_LIMIT_BYTES = 2 * 10**9
# Syncing many files together is quicker than one by one, so small files land in batches.
_BATCH_BYTES = 32 * 1024 * 1024
_BYTES_PER_FILE = 8 * 1024  # what a file adds to a batch beyond its size


class Selection(NamedTuple):
    """Which outputs to fetch, and where they land."""

    to: str | None = None
    globs: Sequence[str] = ()
    limit_bytes: int | None = None
    verifies: bool = False  # read the copies that are here already, to find damaged ones
    only_stages: bool = False  # only download to the staging folder, and put nothing in place


def pull(
    agent: AgentClient,
    job: KnownJob,
    reporter: Reporter,
    selection: Selection,
    task: tuple[str, str] | None = None,
) -> Pulled:
    """Fetch the job's outputs, or one task's if `task` gives its id and its subfolder's name."""
    only = Pull(agent, job, reporter, selection, task)
    drop_files_over_limit([only], selection.limit_bytes)
    return only.run()


def drop_files_over_limit(pulls: Sequence["Pull"], limit_bytes: int | None) -> None:
    """Drop the largest files from the pulls, so that all together fit within the limit."""
    wanted = [(entry.size, path, each) for each in pulls for path, entry in each.wanted.items()]
    total = 0
    for size, path, each in sorted(wanted, key=lambda row: row[0]):
        total += size
        if limit_bytes is not None and total > limit_bytes:
            each.result.too_large[path] = each.wanted.pop(path).size


class Pull:
    """One fetch of a job's outputs. The constructor lists them, and `run` downloads them."""

    def __init__(
        self,
        agent: AgentClient,
        job: KnownJob,
        reporter: Reporter,
        selection: Selection,
        task: tuple[str, str] | None = None,
    ) -> None:
        """List the job's outputs, or one task's if `task` gives its id and its subfolder's name."""
        self.source = task[0] if task else job.id
        self.wanted: Tree = {}  # the files that have yet to come
        self._agent = agent
        self._job = job
        self._reporter = reporter
        # Fetched files are reported in one call: a host with a full disk can record only "all".
        self._unmarked: dict[str, list[int]] = {}
        self._commit_at = time.monotonic() + 2
        part = tree.check_path(task[1].replace("/", "-")) if task else ""
        listing = agent.outputs(self.source)
        listed = self._listed = listing.entries
        if not selection.only_stages:  # staging runs beside other pulls, so it writes no record
            forget_lost_versions(record_path(job.id, part), listed)
        self._destinations = Destinations(job, part, selection.to, listing)
        self._staging = StagingArea(self._destinations.staging_folder, listed)
        globs, subfolder = selection.globs, part or job.id.partition(".")[2]
        self._selected = _matching(listed, globs, job.folder, subfolder) if globs else listed
        self.result = self._destinations.result
        self.result.matched_globs = {
            glob for glob in globs if _matching(listed, [glob], job.folder, subfolder)
        }
        self.result.cut_short = [path for path in listing.cut_short if path in self._selected]
        self._find_wanted(listing.ctimes_ns, selection.verifies)

    def _find_wanted(self, ctimes_ns: dict[str, int], verifies: bool) -> None:
        for path, entry in self._selected.items():
            if entry.kind != tree.FILE:
                continue
            if self._destinations.main.has(path, entry, ctimes_ns[path], verifies=verifies):
                self.result.files[path] = entry.size
                self._note_fetched(path, entry, ctimes_ns[path])
            else:
                self.wanted[path] = entry

    def run(self) -> Pulled:
        try:
            self._land_all()
        except OSError as error:
            problem = "the disk here is full" if error.errno in DISK_FULL else str(error)
            raise FerryError(
                f"could not fetch the outputs of job {self._job.id}: {problem}",
                f"ferry pull {self._job.id} --to DIR; they are safe on {self._agent.name}",
            ) from error
        return self.result

    def _land_all(self) -> None:
        self._destinations.prepare_landing(expects_files=bool(self._selected))
        try:
            if self.wanted or self._staging.folder.exists():
                with self._staging.locked():
                    self._drop_unwanted_parts()
                    self._agent.link.persist(self._fetch)
        finally:
            self._commit()
        self._mark_fetched()
        self._destinations.put_folders_and_links(self._selected)

    def stage(self, due: Tree, advance: Advance) -> Iterator[str]:
        """Fetch files into the staging area only, and yield those that have come whole."""
        advance(0)
        self._destinations.prepare_staging()
        with self._staging.locked():
            advance(0)  # raises if the job's final pull began while this waited for the lock
            self._drop_unwanted_parts()
            if tree.total_size(due) > files.free_bytes(self._staging.folder) // 2:
                return
            downloader = Downloader(self._staging, self.result.folder, advance)
            for item in downloader.fetch(self._agent, self.source, due, only_closed=True):
                if isinstance(item, Download):
                    yield item.path

    def _drop_unwanted_parts(self) -> None:
        """Remove the staged parts of files that the job has deleted, or that are here already."""
        listed = (path for path, entry in self._listed.items() if entry.kind == tree.FILE)
        self._staging.keep_only(path for path in listed if path not in self.result.files)

    def _fetch(self) -> None:
        """Fetch the files, taking each out of `wanted`, so that a retry goes on from there."""
        if not self.wanted:
            return
        total = tree.total_size(self.wanted)
        needed = total - sum(map(os.path.getsize, self._staging.contents()))
        if needed > (free := files.free_bytes(self._staging.folder)):
            raise FerryError(
                f"the outputs need {format_size(needed)}, and {format_size(free)} is free here",
                f"ferry pull {self._job.id} --to DIR, or with a GLOB; they are safe on the host",
            )
        with self._reporter.progress("fetching", total) as advance:
            downloader = Downloader(self._staging, self.result.folder, advance)
            self._land_in_batches(downloader.fetch(self._agent, self.source, self.wanted))
        if self.wanted:
            raise FerryError("a file transfer broke off", f"ferry pull {self._job.id}")

    def _land_in_batches(self, downloads: Iterable[Download | FailedDownload]) -> None:
        """Sync each batch and put it in place while the next one arrives."""
        batch: list[list[Download]] = []
        batch_bytes = 0
        landing: Background[None] | None = None
        try:
            for group in self._in_groups(downloads):
                batch.append(group)
                batch_bytes += sum(item.entry.size + _BYTES_PER_FILE for item in group)
                if batch_bytes >= _BATCH_BYTES:
                    if landing:
                        landing.result()
                    landing, batch, batch_bytes = Background(self._land, batch), [], 0
        finally:
            if landing:
                landing.result()
        self._land(batch)

    def _in_groups(
        self, downloads: Iterable[Download | FailedDownload]
    ) -> Iterator[list[Download]]:
        """Yield a new folder's small files together once all have come, and other files singly."""
        subfolder_of, is_new = self._staging.subfolder_of, cache(self._destinations.is_new_folder)
        awaited = Counter(subfolder_of(p) for p in self.wanted if is_new(p.rpartition("/")[0]))
        arrived: dict[str | None, list[Download]] = defaultdict(list)
        for item in downloads:
            awaited[subfolder := subfolder_of(item.path)] -= 1
            if isinstance(item, Download):
                arrived[subfolder].append(item)
            else:
                self._destinations.skip(item.path, item.problem)
                del self.wanted[item.path]
            if subfolder in arrived and (not subfolder or awaited[subfolder] <= 0):
                yield arrived.pop(subfolder)

    def _land(self, batch: Sequence[Sequence[Download]]) -> None:
        files.sync_all([item.staged for group in batch for item in group])
        for group in batch:
            for item in self._destinations.put_files(group):
                self._note_fetched(item.path, item.entry, item.ctime_ns)
            for item in group:
                del self.wanted[item.path]
        if time.monotonic() >= self._commit_at:
            self._commit()

    def _commit(self) -> None:
        """Record what has landed. This rewrites the whole record, so a slow one delays the next."""
        began = time.monotonic()
        self._destinations.commit()
        self._commit_at = time.monotonic() + max(2, 20 * (time.monotonic() - began))

    def _note_fetched(self, path: str, entry: Entry, ctime_ns: int) -> None:
        self._unmarked[path] = [entry.size, entry.mtime_ns, ctime_ns]

    def _mark_fetched(self) -> None:
        if self._unmarked:
            with suppress(FerryError):  # at worst, `clean` keeps more than it needs to
                self._agent.mark_fetched(self.source, self._unmarked)
                self._unmarked = {}


def _matching(listed: Tree, globs: Sequence[str], folder: str, part: str) -> Tree:
    """Filter by globs as in `.gitignore`, from the project's top or from where the job ran."""
    from pathspec import GitIgnoreSpec

    patterns = GitIgnoreSpec.from_lines(glob.removeprefix("./") for glob in globs)
    return {
        path: entry
        for path, entry in listed.items()
        if any(map(patterns.match_file, (path, path.removeprefix(f"{folder}/"), f"{part}/{path}")))
    }
