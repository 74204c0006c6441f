"""Fetching what a job wrote."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuferry.agent import files, tree
from gpuferry.agent.errors import DISK_FULL, FerryError
from gpuferry.agent.quantities import format_size
from gpuferry.agent.tree import Entry, Tree
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.landing import Landing, replace_link
from gpuferry.jobs.reporter import Reporter
from gpuferry.link import transfer
from gpuferry.link.link import Link
from gpuferry.link.transfer import Download
from gpuferry.plan.listing import RUNS_FOLDER
from gpuferry.plan.spec import find_project

AUTOMATIC_LIMIT_BYTES = 2 * 10**9
# Syncing is slow and goes quicker in company, so small files land in batches.
_BATCH_FILES, _BATCH_BYTES = 1000, 16 * 1024 * 1024


@dataclass
class Pulled:
    folder: Path
    files: dict[str, int] = field(default_factory=dict)  # those now here, with their sizes
    unsettled: list[str] = field(default_factory=list)  # of those, the ones still being written
    too_large: dict[str, int] = field(default_factory=dict)
    set_aside: dict[str, Path] = field(default_factory=dict)  # the user's own was in the way
    replaced: dict[str, Path] = field(default_factory=dict)  # where the older file now is
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason

    def absorb(self, part: "Pulled") -> None:
        """`part` went to a folder inside this one."""
        prefix = f"{part.folder.name}/"
        self.unsettled += [prefix + path for path in part.unsettled]
        for name in ("files", "too_large", "set_aside", "replaced", "skipped"):
            getattr(self, name).update({prefix + k: v for k, v in getattr(part, name).items()})


def runs_folder(job: KnownJob) -> Path:
    is_here = job.project and os.path.isdir(job.project)
    return (Path(job.project or "") if is_here else find_project(Path.cwd())) / RUNS_FOLDER


def pull(
    link: Link,
    job: KnownJob,
    reporter: Reporter,
    *,
    to: str | None = None,
    globs: Sequence[str] = (),
    limit_bytes: int | None = None,
    task: tuple[str, str] | None = None,
) -> Pulled:
    """With the id of a `task` and a folder's name, its outputs there, in place of the chief's."""
    try:
        return _Pull(link, job, reporter, to, task).run(globs, limit_bytes)
    except OSError as error:
        problem = "the disk here is full" if error.errno in DISK_FULL else str(error)
        raise FerryError(
            f"could not fetch the outputs of job {job.id}: {problem}",
            f"ferry pull {job.id} --to DIR; they are safe on {link.name}",
        ) from error


class _Pull:
    def __init__(
        self,
        link: Link,
        job: KnownJob,
        reporter: Reporter,
        to: str | None,
        task: tuple[str, str] | None,
    ) -> None:
        self._link = link
        self._source = task[0] if task else job.id
        self._part = part = tree.check_path(task[1].replace("/", "-")) if task else ""
        self._job = job
        self._reporter = reporter
        self._runs = runs_folder(job)
        project = self._runs.parent
        self._own = self._landing = Landing(self._runs.joinpath(*job.id.split("."), part), job.id)
        self._staging = self._runs / ".partial" / f"{job.id}{part}"
        if to and (folder := Path(to).resolve()) / part != self._own.folder:
            # `--to .` means "as if it had run here", also from a subfolder of the project.
            folder = project if folder == project / job.folder else folder
            self._landing = Landing(folder / part, job.id)
            self._staging = folder / ".ferry-partial" / f"{job.id}{part}"
        self._result = Pulled(self._landing.folder)
        self._originals: dict[str, str] = {}
        self._unmarked: dict[str, list[int]] = {}  # a full disk there takes only all at once

    def run(self, globs: Sequence[str], limit_bytes: int | None) -> Pulled:
        answer = self._link.call("outputs", job=self._source)
        self._originals = answer["originals"]
        listed = tree.from_json(answer["entries"])
        chosen = _matching(listed, globs, self._job.folder, self._part) if globs else listed
        if self._landing is self._own and (chosen or not self._part):
            self._open_own_folder()
        wanted = {path: entry for path, entry in chosen.items() if entry.kind == tree.FILE}
        for path, entry in list(wanted.items()):
            if self._landing.has(path, entry, even_if_edited=self._landing is self._own):
                self._result.files[path] = wanted.pop(path).size
        self._mark_fetched({path: listed[path] for path in self._result.files})
        if limit_bytes is not None:
            self._leave_the_largest(wanted, limit_bytes)
        if wanted:
            with self._staging_area():
                self._link.persist(lambda: self._fetch(wanted))
        elif self._staging.exists():  # from a pull that was killed as it ended
            with self._staging_area():
                pass
        for path, entry in chosen.items():
            with self._skipping(path):
                if entry.kind == tree.FOLDER:
                    self._landing.put_folder(path)
                elif entry.kind == tree.LINK:
                    self._landing.put_link(path, entry.content)
                elif entry.kind == tree.UNREADABLE:
                    raise FerryError("you may not read that folder on the host")
        self._landing.commit()
        return self._result

    def _leave_the_largest(self, wanted: Tree, limit_bytes: int) -> None:
        total = 0
        for path in sorted(wanted, key=lambda path: wanted[path].size):
            total += wanted[path].size
            if total > limit_bytes:
                self._result.too_large[path] = wanted.pop(path).size

    def _fetch(self, wanted: Tree) -> None:
        """Takes out of `wanted` what it has dealt with, so that it can be called again."""
        total = tree.total_size(wanted)
        needed = total - sum(path.stat().st_size for path in self._staging.iterdir())
        if needed > (free := files.free_bytes(self._staging)):
            raise FerryError(
                f"the outputs need {format_size(needed)}, and {format_size(free)} is free here",
                f"ferry pull {self._job.id} --to DIR, or with a GLOB; they are safe on the host",
            )
        batch: list[Download] = []
        batch_bytes = 0
        with self._reporter.progress("fetching", total) as advance:
            for item in transfer.download(
                self._link, self._source, list(wanted), self._staging, advance
            ):
                batch.append(item)
                batch_bytes += wanted[item.path].size
                if len(batch) in (_BATCH_FILES, len(wanted)) or batch_bytes >= _BATCH_BYTES:
                    self._land(batch, wanted)
                    batch, batch_bytes = [], 0

    def _land(self, batch: Sequence[Download], wanted: Tree) -> None:
        landed: Tree = {}
        for path, staged, entry, problem, unsettled in batch:
            del wanted[path]
            with self._skipping(path):
                if entry is None:
                    raise FerryError(str(problem))
                if unsettled and not self._landing.only_grows(path, staged):
                    raise FerryError("the job is rewriting it; your earlier copy is kept")
                self._result.unsettled += [path] * unsettled
                files.sync(staged)
                self._put(path, entry, staged)
                landed[path] = entry
            staged.unlink(missing_ok=True)  # if it was skipped
        self._landing.commit()
        self._mark_fetched(landed)

    def _put(self, path: str, entry: Entry, staged: Path) -> None:
        if self._landing is self._own or self._make_way(path, entry):
            self._landing.put_file(path, entry, staged)
            self._result.files[path] = entry.size
        else:
            self._open_own_folder()
            self._own.put_file(path, entry, staged)
            self._own.commit()
            self._result.set_aside[path] = self._own.folder / path

    def _make_way(self, path: str, entry: Entry) -> bool:
        """In a folder of the user's. False if what is there has to stay."""
        original = self._originals.get(path)
        try:
            target = self._landing.place(path)
        except FerryError:  # a link or a file is in the way
            return False
        if self._landing.is_edited(path, entry, original, self._job.submitted):
            return False
        if self._landing.would_lose(path, entry, original):
            self._make_runs_folder()
            keep = self._runs / f"{self._job.id}-replaced"
            keep.mkdir(exist_ok=True)
            shutil.move(target, kept := tree.place_in(keep, str(Path(self._part, path))))
            self._result.replaced[path] = kept
        return True

    def _mark_fetched(self, entries: Tree) -> None:
        self._unmarked.update({path: [e.size, e.mtime_ns] for path, e in entries.items()})
        if entries:
            with suppress(FerryError):  # at worst, `clean` keeps more than it needs to
                self._link.call("fetched", job=self._source, versions=self._unmarked)
                self._unmarked = {}

    def _make_runs_folder(self) -> None:
        self._runs.mkdir(exist_ok=True)
        ignores = self._runs / ".gitignore"
        if not (ignores.exists() and ignores.stat().st_size):  # a full disk leaves it empty
            ignores.write_text("*\n")

    def _open_own_folder(self) -> None:
        self._make_runs_folder()
        self._own.folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # a filesystem without links, or a folder by that name
            replace_link(self._runs / "latest", self._job.id.partition(".")[0])

    @contextmanager
    def _skipping(self, path: str) -> Iterator[None]:
        try:
            yield
        except FerryError as error:
            self._result.skipped[path] = error.message
        except OSError as error:  # such as a name that this filesystem does not allow
            if error.errno in DISK_FULL:
                raise
            self._result.skipped[path] = str(error.strerror)

    @contextmanager
    def _staging_area(self) -> Iterator[None]:
        """Unfinished files stay here, out of sight, for the next try. One pull at a time."""
        while True:
            try:
                self._staging.mkdir(parents=True, exist_ok=True)
                lock = os.open(self._staging, os.O_RDONLY)
            except (FileNotFoundError, FileExistsError):
                if not self._staging.parent.parent.is_dir() or self._staging.parent.is_file():
                    raise
                continue  # another pull has just tidied up
            with suppress(OSError):  # without locks, the hashes still catch a collision
                fcntl.flock(lock, fcntl.LOCK_EX)
            if self._staging.exists():  # else the pull that we waited for has removed it
                break
            os.close(lock)
        try:
            yield
            for folder in (self._staging, self._staging.parent):
                with suppress(OSError):
                    folder.rmdir()
        finally:
            os.close(lock)


def _matching(listed: Tree, globs: Sequence[str], folder: str, part: str) -> Tree:
    """Globs are read as in `.gitignore`, from the top of the project or from where the job ran."""
    from pathspec import GitIgnoreSpec

    patterns = GitIgnoreSpec.from_lines(glob.removeprefix("./") for glob in globs)
    return {
        path: entry
        for path, entry in listed.items()
        if any(map(patterns.match_file, (path, path.removeprefix(f"{folder}/"), f"{part}/{path}")))
    }
