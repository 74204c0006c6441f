"""Decides where each fetched output lands, and what becomes of a file that is already there.

Outputs go to the job's own folder in `ferry-runs`, or to one that the user names. A file that would
replace the user's edit, or a better copy of itself, goes elsewhere or has that file moved aside.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.download import OutputListing
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.jobs.index import KnownJob, whole_id
from gpuferry.jobs.outputs.output_dir import OutputDir, record_path, replace_link
from gpuferry.link.transfer import Download
from gpuferry.plan.listing import RUNS_FOLDER
from gpuferry.plan.projects import find_project

RECORD_FOLDER = ".ferry"
REPLACED, UNFINISHED = "-replaced", "-unfinished"  # suffixes of folders beside a job's own


@dataclass
class Pulled:
    """What a pull has fetched, and what it has not."""

    folder: Path
    files: dict[str, int] = field(default_factory=dict)  # sizes of the outputs now here
    unsettled: list[str] = field(default_factory=list)  # fetched while still being written
    cut_short: list[str] = field(default_factory=list)  # open when the job was killed
    too_large: dict[str, int] = field(default_factory=dict)
    # Where outputs went instead, because the file in their place had to stay.
    set_aside: dict[str, Path] = field(default_factory=dict)
    replaced: dict[str, Path] = field(default_factory=dict)  # where the older file now is
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    missed: list[str] = field(default_factory=list)  # an ended job's skipped files and folders
    matched_globs: set[str] = field(default_factory=set)  # globs that selected some output

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.set_aside or self.skipped or self.too_large)

    def absorb(self, part: "Pulled") -> None:
        """Add the result of a pull that went to this folder, or to one inside it."""
        prefix = "" if part.folder == self.folder else f"{part.folder.name}/"
        self.matched_globs |= part.matched_globs
        self.unsettled += [prefix + path for path in part.unsettled]
        self.cut_short += [prefix + path for path in part.cut_short]
        self.missed += [prefix + path for path in part.missed]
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


class Destinations:
    """The folders in which one pull's files can land. `result` records where each file went."""

    def __init__(self, job: KnownJob, part: str, to: str | None, listing: OutputListing) -> None:
        """`part` names the subfolder for a task's outputs, and `to` the user's choice of folder."""
        self._job = job
        self._part = part
        self._listing = listing
        self._runs = runs_folder(job)
        project, record = self._runs.parent, record_path(job.id, part)
        self._own = self.main = OutputDir(own_folder(job) / part, record)
        self._unfinished = OutputDir(self._runs / f"{job.id}{UNFINISHED}" / part, record)
        self.staging_folder = self._runs / ".partial" / f"{job.id}{part}"
        if to and (folder := Path(to).resolve()) / part != self._own.folder:
            # `--to .` means "as if it had run here", also from a subfolder of the project.
            folder = project if folder == project / job.folder else folder
            self.main = OutputDir(folder / part, record)
            self.staging_folder = folder / ".ferry-partial" / f"{job.id}{part}"
        self.result = Pulled(self.main.folder)

    def prepare_staging(self) -> None:
        if self.main is self._own:
            make_runs_folder(self._runs)

    def prepare_landing(self, *, expects_files: bool) -> None:
        """Make the job's own folder if it is the main one, and clear the way for folders."""
        if self.main is self._own and (expects_files or not self._part):
            self._open_own_folder()
        for path, entry in self._listing.entries.items():
            if entry.kind == tree.FOLDER and self.main.holds_earlier_version(path):
                self._move_aside(self.main, path)  # the job has replaced this file with a folder

    def is_new_folder(self, path: str) -> bool:
        is_usual = path and not tree.is_under(path, [RECORD_FOLDER])
        return bool(is_usual) and not os.path.lexists(self.main.folder / path)

    def put_files(self, group: Sequence[Download]) -> list[Download]:
        """Put synced files of one folder in place, and return those that have landed."""
        if len(group) > 1 and self.main.put_new_folder(group):
            for item in group:
                self._count(item, self.main)
            return list(group)
        return [item for item in group if self._try_to_put(item)]

    def put_folders_and_links(self, entries: Tree) -> None:
        for path, entry in entries.items():
            try:
                if entry.kind == tree.FOLDER:
                    self.main.put_folder(path)
                elif entry.kind == tree.LINK:
                    self.main.put_link(path, entry.content)
                elif entry.kind == tree.UNREADABLE:
                    raise FerryError("you may not read that folder on the host")
            except (FerryError, OSError) as error:
                self.skip(path, _reason_to_skip(error))
        self.main.commit()

    def skip(self, path: str, reason: str) -> None:
        """Note why a path is not fetched. That is no failure for a link, or while the job runs."""
        self.result.skipped[path] = reason
        if self._listing.is_final and self._listing.entries[path].kind != tree.LINK:
            self.result.missed.append(path)

    def commit(self) -> None:
        for destination in (self.main, self._own, self._unfinished):
            destination.commit()

    def _try_to_put(self, item: Download) -> bool:
        try:
            self._count(item, self._put(item))
        except (FerryError, OSError) as error:
            self.skip(item.path, _reason_to_skip(error))
            files.remove(Path(item.staged))
            return False
        return True

    def _put(self, item: Download) -> OutputDir:
        """Put one file in place, and return where."""
        path, staged, entry, ctime_ns, is_unsettled = item
        destination = self.main
        if is_unsettled and destination.would_lose(path, staged):
            raise FerryError("the job is rewriting it; your earlier copy is kept")
        if not destination.is_vacant(path) or tree.is_under(path, [RECORD_FOLDER]):
            destination = self._destination_for(path, entry, staged)
            if (twin := destination.twin_of(path)) in self._listing.entries:
                raise FerryError(f"this filesystem cannot tell it from {twin}")
            self._keep_what_is_there(destination, path, staged)
        destination.put_file(path, entry, ctime_ns, staged)
        return destination

    def _count(self, item: Download, destination: OutputDir) -> None:
        """Add a file that has landed to the result."""
        if item.is_unsettled:
            self.result.unsettled.append(item.path)
        if destination is self.main:
            self.result.files[item.path] = item.entry.size
        else:
            self.result.set_aside[item.path] = destination.folder / item.path

    def _destination_for(self, path: str, entry: Entry, staged: str) -> OutputDir:
        """Return the main destination, unless what it has at `path` must stay in place."""
        destination = self.main
        if destination is not self._own and self._is_the_users(path, entry):
            self._open_own_folder()
            destination = self._own
        if destination is self._own and tree.is_under(path, [RECORD_FOLDER]):
            raise FerryError("the job's record is kept there; --to DIR fetches it")
        if path in self._listing.cut_short and destination.would_lose(path, staged):
            make_runs_folder(self._runs)
            destination = self._unfinished
        return destination

    def _is_the_users(self, path: str, entry: Entry) -> bool:
        try:
            self.main.place(path)
        except FerryError:  # a link or a file is in the way
            return True
        return self.main.is_edited(
            path, entry, self._listing.originals.get(path), self._job.submitted
        )

    def _keep_what_is_there(self, destination: OutputDir, path: str, staged: str) -> None:
        """Move aside the file that `staged` is to replace, unless it is clearly obsolete."""
        target = destination.place(path)
        if target.is_dir():
            self._move_aside(destination, path)
        if not target.is_file():
            return
        # A smaller file may be a save that was cut off unnoticed, so it is not progress.
        is_progress = self._listing.is_healthy and os.stat(staged).st_size >= target.stat().st_size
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

    def _open_own_folder(self) -> None:
        make_runs_folder(self._runs)
        self._own.folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # a filesystem without links, or a folder by that name
            replace_link(self._runs / "latest", whole_id(self._job.id).partition(".")[0])


def _reason_to_skip(error: FerryError | OSError) -> str:
    """Describe one path's failure, such as a name that is not allowed here. A full disk raises."""
    if isinstance(error, FerryError):
        return error.message
    if error.errno in DISK_FULL:
        raise error
    return str(error.strerror)
