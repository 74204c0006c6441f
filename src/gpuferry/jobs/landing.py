"""Putting fetched outputs in place: inside their folder, whole, and never over the user's edits."""

import os
from contextlib import suppress
from pathlib import Path

from gpuferry.agent import files, records, tree
from gpuferry.agent.errors import FerryError
from gpuferry.agent.tree import Entry
from gpuferry.jobs import index

_CLOCK_TICK_S = 0.02  # file times come from a coarser clock than time.time()


class Landing:
    """One destination of one job's outputs. Everything from the host is taken as untrusted."""

    def __init__(self, folder: Path, job_id: str) -> None:
        self.folder = folder
        self._record_path = index.pull_record(job_id)
        self._record = records.read(self._record_path) or {}
        # By path: its size and time on the host, and then here.
        self._landed: dict[str, list[int]] = self._record.setdefault(str(folder), {})
        self._spellings = {path.casefold(): path for path in self._landed}
        self._touched: set[Path] = set()

    def has(self, path: str, entry: Entry, *, even_if_edited: bool) -> bool:
        landed, here = self._landed.get(path, []), self._version_here(path)
        is_current = landed[:2] == [entry.size, entry.mtime_ns] and here is not None
        return is_current and (even_if_edited or landed[2:] == here)

    def is_edited(self, path: str, arriving: Entry, original: str | None, submitted: float) -> bool:
        """Whether something is at `path` that the user made or changed since submitting."""
        target = self.folder / path
        if not os.path.lexists(target) or self._landed.get(path, [])[2:] == self._version_here(
            path
        ):
            return False
        if target.is_symlink() or not target.is_file():
            return True
        content = files.hash_of(target).hexdigest()
        if content in (arriving.content, original):
            return False
        return original is not None or target.stat().st_ctime > submitted - _CLOCK_TICK_S

    def would_lose(self, path: str, arriving: Entry, original: str | None) -> bool:
        """Whether `path` holds content that the job neither was sent nor made."""
        target = self.folder / path
        if not target.is_file() or self._landed.get(path, [])[2:] == self._version_here(path):
            return False
        return files.hash_of(target).hexdigest() not in (arriving.content, original)

    def only_grows(self, path: str, staged: Path) -> bool:
        """Whether `staged` begins with what is at `path`, as a log does and a checkpoint not."""
        target = self.folder / path
        if not target.is_file():
            return True
        return (
            files.hash_of(target).digest() == files.hash_of(staged, target.stat().st_size).digest()
        )

    def put_file(self, path: str, entry: Entry, staged: Path) -> None:
        """`staged` has been verified and synced."""
        target = self.place(path)
        twin = self._spellings.setdefault(path.casefold(), path)
        if twin != path and target.exists() and target.samefile(self.folder / twin):
            raise FerryError(f"this filesystem cannot tell it from {twin}")
        os.chmod(staged, entry.mode & 0o777 | 0o400)
        os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns))
        if target.is_dir() and not target.is_symlink():
            raise FerryError(f"{target} is a folder here")
        try:
            os.replace(staged, target)
        except OSError:  # a mount point lies between them
            draft = records.temporary_name(target)
            files.copy_file(staged, draft, entry.size, entry.mode & 0o777 | 0o400, entry.mtime_ns)
            files.sync(draft)
            os.replace(draft, target)
            staged.unlink()
        self._touched.update(
            parent for parent in target.parents if parent.is_relative_to(self.folder)
        )
        self._landed[path] = [entry.size, entry.mtime_ns, *(self._version_here(path) or ())]

    def put_folder(self, path: str) -> None:
        target = self.place(path)
        if not os.path.lexists(target):
            target.mkdir()

    def put_link(self, path: str, leads_to: str) -> None:
        # Normalised, `..` can only come first, where no other link can bend it.
        leads_to = os.path.normpath(leads_to)
        goal = os.path.normpath(os.path.join(os.path.dirname(path), leads_to))
        if os.path.isabs(goal) or goal.split("/")[0] == "..":
            raise FerryError(f"it is a link to {leads_to}, outside the job's folder")
        target = self.place(path)
        if target.is_symlink() and os.readlink(target) == leads_to:
            return
        if os.path.lexists(target) and self._landed.get(path, [])[2:] != self._version_here(path):
            raise FerryError(f"{target} is there already")
        replace_link(target, leads_to)
        self._landed[path] = [0, 0, *(self._version_here(path) or ())]

    def commit(self) -> None:
        """Make what has landed survive a power cut, and remember it."""
        if self._touched:
            for folder in (*self._touched, self.folder.parent):
                with suppress(OSError):  # not every filesystem can
                    files.sync(folder)
            self._touched.clear()
        if self._landed:
            files.private_folder(self._record_path.parent)
            records.write(self._record_path, self._record)

    def place(self, path: str) -> Path:
        if ".git" in path.lower().split("/"):
            raise FerryError("git would run what is put in .git")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return tree.place_in(self.folder, path)
        except FileExistsError as error:
            raise FerryError(f"{error.filename} is a file here") from None

    def _version_here(self, path: str) -> list[int] | None:
        try:
            info = os.lstat(self.folder / path)
        except OSError:
            return None
        return [info.st_size, info.st_mtime_ns]


def replace_link(link: Path, leads_to: str) -> None:
    draft = records.temporary_name(link)
    draft.symlink_to(leads_to)
    os.replace(draft, link)
