"""Puts fetched outputs in place: inside their folder, whole, and never over the user's edits."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs import index
from gpuferry.link.transfer import Download

_CLOCK_TICK_S = 0.02  # file times come from a coarser clock than time.time()


class FetchedFile(NamedTuple):
    """A fetched file's size, times and hash on the host, and its size and times here."""

    size: int
    mtime_ns: int
    size_here: int = -1
    mtime_here_ns: int = -1
    ctime_ns: int | None = None  # on the host
    digest: str | None = None
    ctime_here_ns: int = -1

    def is_whole_at(self, file: Path, *, verifies: bool) -> bool:
        """Say whether the file is still what was fetched. With `verifies`, compare its hash."""
        with suppress(OSError):
            info = file.lstat()
            if verifies and self.digest:
                return info.st_size == self.size and files.hash_of(file).hexdigest() == self.digest
            return (info.st_size, info.st_mtime_ns) == (self.size_here, self.mtime_here_ns)
        return False

    def is_unedited_at(self, file: Path) -> bool:
        """Say whether nobody has changed the file. It is read only if its inode has changed."""
        with suppress(OSError):
            return self.is_whole_at(file, verifies=file.lstat().st_ctime_ns != self.ctime_here_ns)
        return False


def record_path(job_id: str, task: str = "") -> Path:
    """Return the file that says where the outputs of a job, a trial or a task have landed."""
    path = index.pull_records() / index.file_name(job_id)
    return path.with_suffix(f".{task}.json") if task else path


def forget_lost_versions(path: Path, on_host: Tree) -> None:
    """Forget fetched versions that are gone both here and on the host, so cannot be restored."""
    record, lost = records.read(path) or {}, []
    for folder, name, landed in fetched_files(path):
        entry = on_host.get(name)
        is_there = entry and (entry.size, entry.mtime_ns) == (landed.size, landed.mtime_ns)
        if not (is_there or landed.is_whole_at(folder / name, verifies=False)):
            lost.append(record[str(folder)].pop(name))
    if lost:
        records.write(path, record)


def fetched_files(record: Path) -> Iterator[tuple[Path, str, FetchedFile]]:
    """Yield the folder, the path in it and the version of each file in one job's pull record."""
    for folder, rows in (records.read(record) or {}).items():
        for path, row in rows.items():
            yield Path(folder), path, records.from_row(FetchedFile, row)


class OutputDir:
    """One destination of one job's outputs. Everything from the host is taken as untrusted."""

    def __init__(self, folder: Path, record: Path) -> None:
        self.folder = folder
        self._record_path = record
        rows = (records.read(self._record_path) or {}).get(str(folder), {})
        self._landed = {path: records.from_row(FetchedFile, row) for path, row in rows.items()}
        self._spellings = {path.casefold(): path for path in self._landed}
        self._touched: set[str] = set()  # the folders in which files have landed
        self._placed: set[str] = set()  # the folders that exist, and are behind no link
        self._has_news = False

    def has(self, path: str, entry: Entry, ctime_ns: int, *, verifies: bool) -> bool:
        """Say whether this version of the file has landed here, and is still whole."""
        landed = self._landed.get(path)
        if not landed or (landed.size, landed.mtime_ns) != (entry.size, entry.mtime_ns):
            return False
        is_current = landed.ctime_ns in (ctime_ns, None)
        return is_current and landed.is_whole_at(self.folder / path, verifies=verifies)

    def holds_earlier_version(self, path: str) -> bool:
        """Say whether what is at `path` is this job's own file, untouched since it landed."""
        landed = self._landed.get(path)
        return landed is not None and landed.is_unedited_at(self.folder / path)

    def is_edited(self, path: str, arriving: Entry, original: str | None, submitted: float) -> bool:
        """Say whether the user has made or changed something at `path` since submitting."""
        target = self.folder / path
        if not os.path.lexists(target) or self.holds_earlier_version(path):
            return False
        if target.is_symlink():
            return True
        if not target.is_file():
            return not self._holds_only_earlier_versions(path)
        if files.hash_of(target).hexdigest() in (arriving.content, original):
            return False
        if self._holds_older_output(path, arriving):
            return False
        return original is not None or target.stat().st_ctime > submitted - _CLOCK_TICK_S

    def would_lose(self, path: str, staged: str) -> bool:
        """Say whether a file is at `path` that `staged` does not merely extend, as a log does."""
        target = self.folder / path
        if not target.is_file():
            return False
        if (size := target.stat().st_size) > os.stat(staged).st_size:
            return True
        return files.hash_of(target).digest() != files.hash_of(staged, size).digest()

    def twin_of(self, path: str) -> str | None:
        """Return the fetched file that `path` collides with, on a filesystem that ignores case."""
        twin = self._spellings.get(path.casefold(), path)
        both = (path, twin)
        if twin == path or not all(os.path.lexists(self.folder / each) for each in both):
            return None
        # Inode numbers cannot tell, since FUSE makes one up for each spelling.
        return None if all(map(self._is_listed_as_spelled, both)) else twin

    def put_file(self, path: str, entry: Entry, ctime_ns: int, staged: str) -> None:
        """Move `staged`, which has been verified and synced, into place."""
        target = self._target(path)
        try:
            os.replace(staged, target)
        except IsADirectoryError:
            raise FerryError(f"{target} is a folder here") from None
        except OSError:  # the staging folder is on another filesystem
            with tempfiles.replacing(Path(target)) as temporary:
                files.copy_file(staged, temporary, entry.size, 0o600, entry.mtime_ns)
                files.sync(temporary)
            os.unlink(staged)
        self._touched.add(path.rpartition("/")[0])
        self._note(path, entry, ctime_ns, _stamp(target, entry))

    def put_new_folder(self, inside: Sequence[Download]) -> bool:
        """Rename the staged folder that holds just these synced files, if its place is vacant."""
        path, staged = os.path.dirname(inside[0].path), os.path.dirname(inside[0].staged)
        try:
            if len(os.listdir(staged)) != len(inside) or not self.is_vacant(path):
                return False
            stamps = [_stamp(file.staged, file.entry) for file in inside]
            os.rename(staged, self._target(path))
        except OSError:  # as when the staging folder is on another filesystem
            return False
        self._touched.add(path)
        for file, here in zip(inside, stamps, strict=True):
            self._note(file.path, file.entry, file.ctime_ns, here)
        return True

    def put_folder(self, path: str) -> None:
        target = self.place(path)
        if not os.path.lexists(target):
            target.mkdir()

    def put_link(self, path: str, leads_to: str) -> None:
        # Normalising leaves `..` only at the start, where no other link can redirect it.
        leads_to = os.path.normpath(leads_to)
        goal = os.path.normpath(os.path.join(os.path.dirname(path), leads_to))
        if os.path.isabs(goal) or goal.split("/")[0] == "..":
            raise FerryError(f"it is a link to {leads_to}, outside the job's folder")
        target = self.place(path)
        if target.is_symlink() and os.readlink(target) == leads_to:
            return
        if os.path.lexists(target) and not self.holds_earlier_version(path):
            raise FerryError(f"{target} is there already")
        replace_link(target, leads_to)
        self._note(path, Entry(tree.LINK), None, target.lstat())

    def commit(self) -> None:
        """Make what has landed survive a power cut, and remember it."""
        if self._touched:
            inside = self._touched.union(*map(tree.parents, self._touched))
            with suppress(OSError):  # not every filesystem can sync a folder
                files.sync_all([f"{self.folder}/{folder}" for folder in (*inside, "", "..")])
            self._touched.clear()
        if self._has_news:
            record = records.read(self._record_path) or {}  # keep the job's other destinations
            files.private_folder(self._record_path.parent)
            records.write(self._record_path, {**record, str(self.folder): self._landed})
            self._has_news = False

    def is_vacant(self, path: str) -> bool:
        """Say whether nothing is at `path`, and no link or file is in place of its folders."""
        try:
            os.lstat(self._target(path))
        except FileNotFoundError:
            return True
        except FerryError:  # a link or a file is on the way there
            return False
        return False

    def place(self, path: str) -> Path:
        """Return where a path goes, after making its folders, none of which may be a link."""
        return Path(self._target(path))

    def _is_listed_as_spelled(self, path: str) -> bool:
        steps = (self.folder / step for step in (*tree.parents(path), path))
        return all(step.name in os.listdir(step.parent) for step in steps)

    def _holds_only_earlier_versions(self, folder: str) -> bool:
        top = self.folder / folder
        inside = [Path(parent, name) for parent, _, names in os.walk(top) for name in names]
        paths = (str(file.relative_to(self.folder)) for file in inside)
        return bool(inside) and all(map(self.holds_earlier_version, paths))

    def _holds_older_output(self, path: str, arriving: Entry) -> bool:
        """Say whether the file at `path` is one that another job wrote earlier, untouched since."""
        rows = (each[path] for each in self._landed_by_any_job if path in each)
        return any(
            landed.mtime_ns <= arriving.mtime_ns and landed.is_unedited_at(self.folder / path)
            for landed in (records.from_row(FetchedFile, row) for row in rows)
        )

    @cached_property
    def _landed_by_any_job(self) -> list[Json]:
        pull_records = self._record_path.parent.glob("*.json")
        return [(records.read(each) or {}).get(str(self.folder), {}) for each in pull_records]

    def _target(self, path: str) -> str:
        if tree.is_in_git_folder(tree.check_path(path)):
            raise FerryError("git would run what is put in .git")
        if (folder := path.rpartition("/")[0]) not in self._placed:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                tree.place_in(self.folder, path)
            except FileExistsError as error:
                raise FerryError(f"{error.filename} is a file here") from None
            self._placed.add(folder)
        return f"{self.folder}/{path}"

    def _note(self, path: str, entry: Entry, ctime_ns: int | None, here: os.stat_result) -> None:
        self._landed[path] = FetchedFile(
            entry.size,
            entry.mtime_ns,
            here.st_size,
            here.st_mtime_ns,
            ctime_ns,
            entry.content or None,
            here.st_ctime_ns,
        )
        self._spellings[path.casefold()] = path
        self._has_news = True


def _stamp(file: str, entry: Entry) -> os.stat_result:
    """Set a file's mode and mtime, which small files already have, and return its `lstat`."""
    here, mode = os.lstat(file), entry.mode & 0o777 | 0o400
    if (here.st_mode & 0o777, here.st_mtime_ns) == (mode, entry.mtime_ns):
        return here
    os.chmod(file, mode)
    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
    return os.lstat(file)


def replace_link(link: Path, leads_to: str) -> None:
    with tempfiles.replacing(link) as temporary:
        temporary.symlink_to(leads_to)
