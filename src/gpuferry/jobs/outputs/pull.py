"""Downloads one job's outputs, and decides where each file lands."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.supply import Advance
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.threads import Background
from gpuferry.jobs.index import KnownJob, whole_id
from gpuferry.jobs.outputs.output_dir import (
    OutputDir,
    forget_lost_versions,
    record_path,
    replace_link,
)
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient
from gpuferry.link.staging import StagingArea
from gpuferry.link.transfer import Download, Downloader
from gpuferry.plan.listing import RUNS_FOLDER
from gpuferry.plan.projects import find_project

AUTOMATIC_LIMIT_BYTES = 2 * 10**9
RECORD_FOLDER = ".ferry"
REPLACED, UNFINISHED = "-replaced", "-unfinished"  # after a job's id: folders beside its own
# Syncing is slow and goes quicker in company, so small files land in batches.
_BATCH_BYTES = 32 * 1024 * 1024
_BYTES_PER_FILE = 8 * 1024  # what a file adds to a batch beyond its size


class Selection(NamedTuple):
    """Which outputs to fetch, and where they land."""

    to: str | None = None
    globs: Sequence[str] = ()
    limit_bytes: int | None = None
    verifies: bool = False  # read the copies that are here already, to find damaged ones
    only_stages: bool = False  # nothing lands


@dataclass
class Pulled:
    """What a pull has fetched, and what it has not."""

    folder: Path
    files: dict[str, int] = field(default_factory=dict)  # those now here, with their sizes
    unsettled: list[str] = field(default_factory=list)  # of those, the ones still being written
    cut_short: list[str] = field(default_factory=list)  # open when the job was killed
    too_large: dict[str, int] = field(default_factory=dict)
    set_aside: dict[str, Path] = field(default_factory=dict)  # the file in its place has stayed
    replaced: dict[str, Path] = field(default_factory=dict)  # where the older file now is
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.set_aside or self.skipped or self.too_large)

    def absorb(self, part: "Pulled") -> None:
        """Add the result of a pull that went to this folder, or to one inside it."""
        prefix = "" if part.folder == self.folder else f"{part.folder.name}/"
        self.unsettled += [prefix + path for path in part.unsettled]
        self.cut_short += [prefix + path for path in part.cut_short]
        for name in ("files", "too_large", "set_aside", "replaced", "skipped"):
            getattr(self, name).update({prefix + k: v for k, v in getattr(part, name).items()})


def runs_folder(job: KnownJob) -> Path:
    if job.project and os.path.isdir(job.project):
        return Path(job.project, RUNS_FOLDER)
    return find_project(Path.cwd()) / RUNS_FOLDER


def own_folder(job: KnownJob) -> Path:
    return runs_folder(job).joinpath(*whole_id(job.id).split("."))


def make_runs_folder(runs: Path) -> None:
    runs.mkdir(exist_ok=True)
    ignores = runs / ".gitignore"
    if not (ignores.exists() and ignores.stat().st_size):  # a full disk leaves it empty
        ignores.write_text("*\n")


def pull(
    agent: AgentClient,
    job: KnownJob,
    reporter: Reporter,
    selection: Selection,
    task: tuple[str, str] | None = None,
) -> Pulled:
    """Fetch the job's outputs; or with `task`, an id and a folder's name, that task's."""
    only = Pull(agent, job, reporter, selection, task)
    leave_the_largest([only], selection.limit_bytes)
    return only.run()


def leave_the_largest(pulls: Sequence["Pull"], limit_bytes: int | None) -> None:
    """Have the pulls fetch only the smallest of all their files, up to one limit."""
    wanted = [(entry.size, path, each) for each in pulls for path, entry in each.wanted.items()]
    total = 0
    for size, path, each in sorted(wanted, key=lambda row: row[0]):
        total += size
        if limit_bytes is not None and total > limit_bytes:
            each.result.too_large[path] = each.wanted.pop(path).size


class Pull:
    """One job's outputs on their way. It lists them when it is made, and fetches them in `run`."""

    def __init__(
        self,
        agent: AgentClient,
        job: KnownJob,
        reporter: Reporter,
        selection: Selection,
        task: tuple[str, str] | None = None,
    ) -> None:
        self._agent = agent
        self.source = task[0] if task else job.id
        self._part = part = tree.check_path(task[1].replace("/", "-")) if task else ""
        self._job = job
        self._reporter = reporter
        self._runs = runs_folder(job)
        project = self._runs.parent
        answer, record = agent.outputs(self.source), record_path(job.id, part)
        listed = self._listed = tree.from_json(answer["entries"])
        if not selection.only_stages:  # which runs beside other pulls, and so writes no record
            forget_lost_versions(record, listed)
        own = own_folder(job) / part
        self._own = self._destination = OutputDir(own, record)
        staging = self._runs / ".partial" / f"{job.id}{part}"
        if selection.to and (folder := Path(selection.to).resolve()) / part != own:
            # `--to .` means "as if it had run here", also from a subfolder of the project.
            folder = project if folder == project / job.folder else folder
            self._destination = OutputDir(folder / part, record)
            staging = folder / ".ferry-partial" / f"{job.id}{part}"
        self._staging = StagingArea(staging, listed)
        self._unfinished = OutputDir(self._runs / f"{job.id}{UNFINISHED}" / part, record)
        self._unmarked: dict[str, list[int]] = {}  # a full disk there takes only all at once
        self._commit_at = time.monotonic() + 2
        self.result = Pulled(self._destination.folder)
        self.wanted: Tree = {}  # the files that have yet to come
        self._originals: dict[str, str] = answer["originals"]
        self._is_healthy: bool = answer["is_healthy"]
        globs, subfolder = selection.globs, part or job.id.partition(".")[2]
        self._chosen = _matching(listed, globs, job.folder, subfolder) if globs else listed
        self.result.cut_short = [path for path in answer["cut_short"] if path in self._chosen]
        self._find_wanted(answer["ctimes_ns"], selection.verifies)

    def _find_wanted(self, ctimes_ns: dict[str, int], verifies: bool) -> None:
        for path, entry in self._chosen.items():
            if entry.kind != tree.FILE:
                continue
            if self._destination.has(path, entry, ctimes_ns[path], verifies=verifies):
                self.result.files[path] = entry.size
                self._unmarked[path] = [entry.size, entry.mtime_ns, ctimes_ns[path]]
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
        if self._destination is self._own and (self._chosen or not self._part):
            self._open_own_folder()
        for path, entry in self._listed.items():
            if entry.kind == tree.FOLDER and self._destination.holds_earlier_version(path):
                self._move_aside(self._destination, path)  # the job has made a folder of it
        try:
            if self.wanted or self._staging.folder.exists():
                with self._staging.locked():
                    self._drop_unwanted_parts()
                    self._agent.link.persist(self._fetch)
        finally:
            self._commit()
        self._mark_fetched()
        for path, entry in self._chosen.items():
            try:
                if entry.kind == tree.FOLDER:
                    self._destination.put_folder(path)
                elif entry.kind == tree.LINK:
                    self._destination.put_link(path, entry.content)
                elif entry.kind == tree.UNREADABLE:
                    raise FerryError("you may not read that folder on the host")
            except (FerryError, OSError) as error:
                self._skip(path, error)
        self._destination.commit()

    def stage(self, chosen: Tree, advance: Advance) -> Iterator[str]:
        """Fetch files into the staging area only, and yield those that have come whole."""
        advance(0)
        if self._destination is self._own:
            make_runs_folder(self._runs)
        with self._staging.locked():
            advance(0)  # which raises if the job's last pull has begun meanwhile
            self._drop_unwanted_parts()
            if tree.total_size(chosen) > files.free_bytes(self._staging.folder) // 2:
                return
            downloader = Downloader(self._staging, self._destination.folder, advance)
            for item in downloader.fetch(self._agent, self.source, chosen, only_closed=True):
                if item.entry:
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
            downloader = Downloader(self._staging, self._destination.folder, advance)
            self._land_in_batches(downloader.fetch(self._agent, self.source, self.wanted))
        if self.wanted:
            raise FerryError("a file transfer broke off", f"ferry pull {self._job.id}")

    def _land_in_batches(self, downloads: Iterable[Download]) -> None:
        """Sync each batch and put it in place while the next one arrives."""
        batch: list[list[Download]] = []
        batch_bytes = 0
        landing: Background[None] | None = None
        try:
            for group in self._in_groups(downloads):
                batch.append(group)
                batch_bytes += sum(self.wanted[item.path].size + _BYTES_PER_FILE for item in group)
                if batch_bytes >= _BATCH_BYTES:
                    if landing:
                        landing.result()
                    landing, batch, batch_bytes = Background(self._land, batch), [], 0
        finally:
            if landing:
                landing.result()
        self._land(batch)

    def _in_groups(self, downloads: Iterable[Download]) -> Iterator[list[Download]]:
        """Yield a new folder's small files together once all have come, and other files singly."""
        subfolder_of = self._staging.subfolder_of
        is_new = cache(self._is_new_folder)
        expected = Counter(subfolder_of(p) for p in self.wanted if is_new(p.rpartition("/")[0]))
        arrived: dict[str | None, list[Download]] = defaultdict(list)
        for item in downloads:
            arrived[subfolder := subfolder_of(item.path)].append(item)
            if not subfolder or len(arrived[subfolder]) >= expected[subfolder]:
                yield arrived.pop(subfolder)

    def _is_new_folder(self, path: str) -> bool:
        is_usual = path and not tree.is_under(path, [RECORD_FOLDER])
        return bool(is_usual) and not os.path.lexists(self._destination.folder / path)

    def _land(self, batch: Sequence[Sequence[Download]]) -> None:
        files.sync_all([item.staged for group in batch for item in group if item.entry])
        for group in batch:
            has_landed = len(group) > 1 and self._land_as_folder(group)
            for item in group:
                del self.wanted[item.path]
                try:
                    self._count(item, self._destination if has_landed else self._land_file(item))
                except (FerryError, OSError) as error:
                    self._skip(item.path, error)
                    files.remove(Path(item.staged))
        if time.monotonic() >= self._commit_at:
            self._commit()

    def _land_as_folder(self, group: Sequence[Download]) -> bool:
        """Rename the group's subfolder into place, if it holds just these files, all sound."""
        folder, staged = os.path.dirname(group[0].path), os.path.dirname(group[0].staged)
        is_whole = all(item.entry for item in group) and len(os.listdir(staged)) == len(group)
        return is_whole and self._destination.put_new_folder(folder, staged, group)

    def _land_file(self, item: Download) -> OutputDir:
        """Put one file in place, and return where."""
        path, staged, entry, ctime_ns, problem, unsettled = item
        if entry is None:
            raise FerryError(str(problem))
        if unsettled and self._destination.would_lose(path, staged):
            raise FerryError("the job is rewriting it; your earlier copy is kept")
        destination = self._destination
        if not destination.is_vacant(path) or tree.is_under(path, [RECORD_FOLDER]):
            destination = self._destination_for(path, entry, staged)
            destination.refuse_twin(path)
            self._keep_what_is_there(destination, path, staged)
        destination.put_file(path, entry, ctime_ns, staged)
        return destination

    def _count(self, item: Download, destination: OutputDir) -> None:
        """Add a file that has landed to the result."""
        assert item.entry
        if item.unsettled:
            self.result.unsettled.append(item.path)
        if destination is self._destination:
            self.result.files[item.path] = item.entry.size
        else:
            self.result.set_aside[item.path] = destination.folder / item.path
        self._unmarked[item.path] = [item.entry.size, item.entry.mtime_ns, item.ctime_ns]

    def _commit(self) -> None:
        """Record what has landed. The record is written whole, so this is paced by its cost."""
        began = time.monotonic()
        for destination in (self._destination, self._own, self._unfinished):
            destination.commit()
        self._commit_at = time.monotonic() + max(2, 20 * (time.monotonic() - began))

    def _destination_for(self, path: str, entry: Entry, staged: str) -> OutputDir:
        """Return the chosen destination, unless what it has at `path` must stay in place."""
        destination = self._destination
        if destination is not self._own and self._is_the_users(path, entry):
            self._open_own_folder()
            destination = self._own
        if destination is self._own and tree.is_under(path, [RECORD_FOLDER]):
            raise FerryError("the job's record is kept there; --to DIR fetches it")
        if path in self.result.cut_short and destination.would_lose(path, staged):
            make_runs_folder(self._runs)
            destination = self._unfinished
        return destination

    def _is_the_users(self, path: str, entry: Entry) -> bool:
        try:
            self._destination.place(path)
        except FerryError:  # a link or a file is in the way
            return True
        return self._destination.is_edited(
            path, entry, self._originals.get(path), self._job.submitted
        )

    def _keep_what_is_there(self, destination: OutputDir, path: str, staged: str) -> None:
        """Move away the file that `staged` is to replace, unless that is surely of no more use."""
        target = destination.place(path)
        if destination is self._own and target.is_dir():
            self._move_aside(destination, path)
        if not target.is_file():
            return
        # A save that was cut off without anyone noticing still shows in its size.
        is_progress = self._is_healthy and os.stat(staged).st_size >= target.stat().st_size
        if is_progress and destination.holds_earlier_version(path):
            return
        if destination.would_lose(path, staged):
            self._move_aside(destination, path)

    def _move_aside(self, destination: OutputDir, path: str) -> None:
        make_runs_folder(self._runs)
        suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
        folders = (self._runs / f"{self._job.id}{REPLACED}{suffix}" for suffix in suffixes)
        inside = str(Path(self._part, path))
        keep = next(folder for folder in folders if not os.path.lexists(folder / inside))
        keep.mkdir(exist_ok=True)
        import shutil  # slow, and seldom needed

        shutil.move(destination.place(path), kept := tree.place_in(keep, inside))
        self.result.replaced[path] = kept

    def _mark_fetched(self) -> None:
        if self._unmarked:
            with suppress(FerryError):  # at worst, `clean` keeps more than it needs to
                self._agent.mark_fetched(self.source, self._unmarked)
                self._unmarked = {}

    def _open_own_folder(self) -> None:
        make_runs_folder(self._runs)
        self._own.folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # a filesystem without links, or a folder by that name
            replace_link(self._runs / "latest", whole_id(self._job.id).partition(".")[0])

    def _skip(self, path: str, error: FerryError | OSError) -> None:
        """Note why a path is not fetched, such as a name that this filesystem does not allow."""
        if isinstance(error, FerryError):
            self.result.skipped[path] = error.message
        elif error.errno in DISK_FULL:
            raise error
        else:
            self.result.skipped[path] = str(error.strerror)


def _matching(listed: Tree, globs: Sequence[str], folder: str, part: str) -> Tree:
    """Filter by globs as in `.gitignore`, from the project's top or from where the job ran."""
    from pathspec import GitIgnoreSpec

    patterns = GitIgnoreSpec.from_lines(glob.removeprefix("./") for glob in globs)
    return {
        path: entry
        for path, entry in listed.items()
        if any(map(patterns.match_file, (path, path.removeprefix(f"{folder}/"), f"{part}/{path}")))
    }
